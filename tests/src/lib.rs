//! End-to-end tests of Tallow.

pub mod fixtures;
