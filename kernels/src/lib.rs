//! Block formats, what each op is, and how it runs on each device.
//!
//! It is internal to Tallow, and any release may change it.

#![allow(unsafe_code)]

pub mod cpu;
pub mod cuda;
pub mod formats;
pub mod ops;
