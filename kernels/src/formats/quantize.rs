//! Encoding `f32` rows, for models that are quantized on load. Candle searches the block scales.

use candle_core::quantized::k_quants::{
    BlockQ4_0, BlockQ4K, BlockQ5_0, BlockQ5_1, BlockQ5K, BlockQ6K, BlockQ8_0, GgmlType,
};
use half::{bf16, f16};

use super::Format;

/// The format can be read but not written.
#[derive(Debug, thiserror::Error)]
#[error("cannot quantize to {0}")]
pub struct CannotQuantize(Format);

/// Appends `values`, which must be whole blocks, to `out` in `format`.
pub fn quantize(format: Format, values: &[f32], out: &mut Vec<u8>) -> Result<(), CannotQuantize> {
    assert!(values.len().is_multiple_of(format.block_len()));
    match format {
        Format::F32 => out.extend(values.iter().flat_map(|value| value.to_le_bytes())),
        Format::F16 => out.extend(values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes())),
        Format::BF16 => out.extend(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes())),
        Format::Q4_0 => blocks::<BlockQ4_0>(format, values, out),
        Format::Q5_0 => blocks::<BlockQ5_0>(format, values, out),
        Format::Q5_1 => blocks::<BlockQ5_1>(format, values, out),
        Format::Q8_0 => blocks::<BlockQ8_0>(format, values, out),
        Format::Q4_K => blocks::<BlockQ4K>(format, values, out),
        Format::Q5_K => blocks::<BlockQ5K>(format, values, out),
        Format::Q6_K => blocks::<BlockQ6K>(format, values, out),
        _ => return Err(CannotQuantize(format)),
    }
    Ok(())
}

fn blocks<B: GgmlType>(format: Format, values: &[f32], out: &mut Vec<u8>) {
    assert_eq!(size_of::<B>(), format.block_bytes());
    let mut blocks = vec![B::zeros(); values.len() / format.block_len()];
    B::from_float(values, &mut blocks);
    // SAFETY: Candle's blocks are `repr(C)` integers and halves; being as large as the file's, they have no padding.
    out.extend_from_slice(unsafe { std::slice::from_raw_parts(blocks.as_ptr().cast(), size_of_val(&blocks[..])) });
}
