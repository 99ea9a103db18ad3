//! Block formats, and how one op runs on one device.

#![allow(unsafe_code)]

pub mod cpu;
pub mod cuda;
pub mod formats;
