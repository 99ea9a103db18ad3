//! The parts that architectures are made of. They name settings and tensors and emit ops; they compute nothing.

mod attention;
mod builder;
mod config;
mod decoder;
mod delta;
mod experts;
mod feed_forward;
mod latent;
mod per_layer;
pub(crate) mod rope;

pub(crate) use attention::{Attention, HEADS, KEY_WIDTH, KV_HEADS, SLIDING_WINDOW, VALUE_WIDTH};
pub(crate) use builder::{Bias, Builder, Module, Notes};
pub(crate) use config::{Config, Name};
pub(crate) use decoder::{
    AFTER_FEED_FORWARD, BEFORE_FEED_FORWARD, Decoder, LAYERS, MAX_LAYERS, Mixed, TRAINED_WINDOW, WIDTH, activation,
};
pub(crate) use delta::{GatedDelta, KimiDelta};
pub(crate) use experts::Mixture;
pub(crate) use feed_forward::{FeedForward, INNER_WIDTH};
pub(crate) use latent::Latent;
pub(crate) use per_layer::PerLayerInput;
