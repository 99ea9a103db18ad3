//! End-to-end tests of Tallow.
