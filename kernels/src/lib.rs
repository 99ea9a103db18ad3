//! Block formats, and how one op runs on one device.
//!
//! It is internal to Tallow, and any release may change it.

#![allow(unsafe_code)]

pub mod cpu;
pub mod cuda;
pub mod formats;
