//! The parts that architectures are made of. They name settings and tensors and emit ops; they compute nothing.

mod builder;
mod config;
mod decoder;
mod rope;

pub(crate) use builder::Builder;
pub(crate) use config::{Config, Name};
pub(crate) use decoder::{Bias, Decoder};
