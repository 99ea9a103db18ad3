//! The parts that architectures are made of. They name settings and tensors and emit ops; they compute nothing.
//!
//! A block's `read` takes its hyperparameters from the [`Config`], and its `build` adds its nodes and weights to the
//! [`Builder`], which is called `b` throughout. A model's fingerprint covers the order in which those are added, so
//! changing that order makes its saved slots unusable.

mod attention;
mod builder;
mod config;
mod decoder;
mod delta;
mod experts;
mod feed_forward;
mod latent;
mod long_rope;
mod per_layer;
pub(crate) mod pooling;
pub(crate) mod rope;

pub(crate) use attention::{Attention, HEADS, KEY_WIDTH, KV_HEADS, KvSource, SLIDING_WINDOW, VALUE_WIDTH};
pub(crate) use builder::{
    Bias, BuildRecord, Builder, GgufTensor, HEAD_PREFIX, Interleaved, Module, Target, whole_shape,
};
pub(crate) use config::{Config, Name};
pub(crate) use decoder::{
    AFTER_FEED_FORWARD, BEFORE_FEED_FORWARD, CONTEXT_LENGTH, Decoder, EMBEDDING, EPSILON, HIDDEN_SIZE, LAYERS,
    MAX_LAYERS, MAY_BE_UNTIED, MIXER_NORM, MTP_LAYERS, MixerOutput, OUTPUT_NORM, check_activation,
};
pub(crate) use delta::{GatedDelta, KimiDelta};
pub(crate) use experts::{Moe, SharedExpert};
pub(crate) use feed_forward::{FeedForward, INTERMEDIATE_SIZE};
pub(crate) use latent::LatentAttention;
pub(crate) use per_layer::PerLayerInput;
