//! The parts that architectures are made of. They name settings and tensors and emit ops; they compute nothing.

mod builder;
mod config;
mod decoder;
mod experts;
pub(crate) mod rope;

pub(crate) use builder::{Bias, Builder};
pub(crate) use config::{Config, Name};
pub(crate) use decoder::{Decoder, SLIDING_WINDOW, activation};
pub(crate) use experts::Mixture;
