//! The end-to-end tests: one binary with a module for each subject, because each test binary takes a while to link.
