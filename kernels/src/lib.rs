//! Block formats, what each op is, and how it runs on each device.
//!
//! It is internal to Tallow, and any release may change it.

#![allow(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod cpu;
pub mod cuda;
pub mod formats;
pub mod grid;
pub mod ops;
