//! Which format each matrix runs in when a model is converted on load.

use std::fmt;
use std::str::FromStr;

use tallow_kernels::formats::Format;

use crate::error::quoted;

/// The precision that a model's matrices are converted to as they load. Norms and biases stay `f32`.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quant {
    /// 32-bit floats.
    F32,
    /// 16-bit floats.
    F16,
    /// 16-bit floats with the range of 32-bit ones.
    BF16,
    /// 8.5 bits a weight.
    Q8_0,
    /// 4.5 bits a weight, and more in the output matrix.
    Q4_0,
    /// llama.cpp's mix of Q4_K and Q6_K, about 4.9 bits a weight.
    Q4_K_M,
}

/// What a matrix does, as far as that decides its format in a mix such as Q4_K_M.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The output projection, which is also the embedding table if the two are tied.
    Output,
    /// Attention's value projection, or one that makes Q, K and V together.
    Value,
    /// The feed-forward block's last projection.
    Down,
    /// The patch embedding. Its input is an image's pixels, which lose too much when rounded to 8 bits in blocks.
    Pixels,
    /// The router of a mixture of experts. A small error there changes which experts are chosen.
    Router,
    /// A table of learned positions, which llama-quantize leaves as they are.
    Positions,
    Other,
}

impl Quant {
    const ALL: [Quant; 6] = [Quant::F32, Quant::F16, Quant::BF16, Quant::Q8_0, Quant::Q4_0, Quant::Q4_K_M];

    /// The format that llama-quantize gives a matrix with rows of `cols`, in `layer` of `layers`.
    pub(crate) fn format(self, role: Role, cols: usize, layer: usize, layers: usize) -> Format {
        let eighth = layers / 8;
        // This is llama.cpp's `use_more_bits`: the first and last eighth of the layers, and every third between.
        let use_more_bits = layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2;
        let choices: &[Format] = match (self, role) {
            (Quant::F32, _) | (_, Role::Router | Role::Positions) => &[Format::F32],
            (Quant::F16, _) => &[Format::F16],
            (Quant::BF16, _) => &[Format::BF16],
            (_, Role::Pixels) => &[Format::F16],
            (Quant::Q8_0, _) => &[Format::Q8_0],
            (Quant::Q4_0 | Quant::Q4_K_M, Role::Output) => &[Format::Q6_K, Format::Q8_0],
            (Quant::Q4_0, _) => &[Format::Q4_0],
            (Quant::Q4_K_M, Role::Value | Role::Down) if use_more_bits => &[Format::Q6_K, Format::Q8_0],
            // These are the 70B models. Eight query heads share each value head, so the extra bit costs little.
            (Quant::Q4_K_M, Role::Value) if layers == 80 => &[Format::Q5_K, Format::Q5_1],
            (Quant::Q4_K_M, _) => &[Format::Q4_K, Format::Q5_0],
        };
        // The first format whose blocks divide a row is taken.
        choices.iter().copied().find(|format| cols.is_multiple_of(format.block_len())).unwrap_or(Format::F16)
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The error for a name that no [`Quant`] has. Its message lists the valid names.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct UnknownQuant(String);

impl FromStr for Quant {
    type Err = UnknownQuant;

    /// Reads a variant's name in any case.
    fn from_str(name: &str) -> Result<Quant, UnknownQuant> {
        Quant::ALL.into_iter().find(|quant| quant.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names = Quant::ALL.map(|quant| quant.to_string().to_lowercase()).join(", ");
            UnknownQuant(format!("cannot quantize to {} on load. Choose one of {names}.", quoted(name)))
        })
    }
}
