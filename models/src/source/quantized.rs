//! Quantized safetensors, which keep a matrix's codes and its scales in two tensors. This joins them into one.

use std::path::Path;
use std::sync::Arc;

use tallow_kernels::formats::Format;

use super::piece::{Encoding, Fp8Scales, MXFP4_CODE_BYTES, Mxfp4Exponents};
use super::{Metadata, Tensor, Tensors};
use crate::error::{Error, Result, quoted};

pub(super) const WAY_OUT: &str = "Use the model's F32, F16, BF16, FP8 or MXFP4 safetensors, or a GGUF file.";

/// What follows an FP8 tensor's name in that of its scales. Despite the first one's name, both multiply.
const SCALE_ENDINGS: [&str; 2] = ["_scale_inv", "_scale"];

/// The scales with which other engines round activations and the KV cache to FP8. Tallow does neither.
const UNUSED_ENDINGS: [&str; 4] = [".input_scale", "activation_scale", ".k_scale", ".v_scale"];

/// The keys under `quantization_config` that may give the rows and columns of a block.
const BLOCK_SIZES: [&str; 2] = ["weight_block_size", "config_groups.group_0.weights.block_structure"];

/// Fails if a `config.json` names a quantization that Tallow cannot read.
pub(crate) fn check_method(settings: &Metadata) -> Result<()> {
    if !settings.keys().any(|key| key.starts_with("quantization_config.")) {
        return Ok(());
    }
    let method = settings.get("quantization_config.quant_method")?.unwrap_or("unnamed");
    let is_fp8 = settings.get("quantization_config.format")? == Some("float-quantized");
    if matches!(method, "fp8" | "fbgemm_fp8" | "mxfp4") || (method == "compressed-tensors" && is_fp8) {
        return Ok(());
    }
    Err(Error::unsupported(
        settings.path(),
        format_args!("quantized safetensors of the kind {}", quoted(method)),
        WAY_OUT,
    ))
}

/// Joins the codes and scales among the tensors of a folder.
pub(super) fn join(mut tensors: Tensors, folder: &Path) -> Result<Tensors> {
    let names_of = |is_wanted: fn(&Encoding) -> bool| {
        let wanted = tensors.0.iter().filter(|(_, tensor)| is_wanted(&tensor.pieces[0].encoding));
        Vec::from_iter(wanted.map(|(name, _)| name.clone()))
    };
    let fp8_names = names_of(|encoding| matches!(encoding, Encoding::Fp8(_)));
    let byte_names = names_of(|encoding| matches!(encoding, Encoding::Bytes));
    for name in byte_names.iter().filter_map(|name| name.strip_suffix("_blocks")) {
        join_mxfp4(&mut tensors, name)?;
    }
    if !fp8_names.is_empty() {
        let block_size = configured_block_size(folder)?;
        for name in &fp8_names {
            join_fp8(&mut tensors, name, block_size)?;
        }
        tensors = tensors.without(|name| UNUSED_ENDINGS.iter().any(|ending| name.ends_with(ending)));
    }
    check_no_bytes(tensors)
}

/// Fails if a tensor of bytes has been left without its other half.
pub(super) fn check_no_bytes(tensors: Tensors) -> Result<Tensors> {
    match tensors.0.iter().find(|(_, tensor)| matches!(tensor.pieces[0].encoding, Encoding::Bytes)) {
        Some((name, tensor)) => {
            Err(Error::unsupported(tensor.path(), format_args!("tensor type U8 (in {})", quoted(name)), WAY_OUT))
        }
        None => Ok(tensors),
    }
}

fn configured_block_size(folder: &Path) -> Result<Option<[usize; 2]>> {
    let settings = Metadata::read_json(&folder.join("config.json"))?;
    for section in ["quantization_config", "text_config.quantization_config"] {
        for key in BLOCK_SIZES {
            if let Some(&[rows @ 1..=i64::MAX, cols @ 1..=i64::MAX]) =
                settings.get::<&[i64]>(&format!("{section}.{key}"))?
            {
                return Ok(Some([rows as usize, cols as usize]));
            }
        }
    }
    Ok(None)
}

fn misfit(name: &str, codes: &Tensor, scales: &Tensor) -> Error {
    let what = format_args!("scales of the shape {:?} for {}, which has {:?}", scales.shape, quoted(name), codes.shape);
    Error::unsupported(codes.path(), what, WAY_OUT)
}

/// Makes `NAME_blocks` a whole tensor, if `NAME_scales` is there.
fn join_mxfp4(tensors: &mut Tensors, name: &str) -> Result<()> {
    let Some(scales) = tensors.0.remove(&format!("{name}_scales")) else { return Ok(()) };
    let codes = tensors.0.get_mut(&format!("{name}_blocks")).expect("its name was found");
    let are_bytes = matches!(scales.pieces[0].encoding, Encoding::Bytes);
    let fits = codes.shape.split_last() == Some((&MXFP4_CODE_BYTES, &scales.shape)) && !scales.shape.contains(&0);
    let Some((&blocks, outer_axes)) = scales.shape.split_last().filter(|_| are_bytes && fits) else {
        return Err(misfit(name, codes, &scales));
    };
    codes.format = Format::MXFP4;
    codes.shape = [outer_axes, &[blocks * Format::MXFP4.block_len()]].concat();
    let piece = &mut codes.pieces[0];
    piece.encoding = Encoding::Mxfp4(Arc::new(Mxfp4Exponents { start: piece.offset, bytes: scales.pieces[0].clone() }));
    Ok(())
}

/// Gives an FP8 tensor its scales, if it has any: one for each matrix, for each row, or for each block.
fn join_fp8(tensors: &mut Tensors, name: &str, block_size: Option<[usize; 2]>) -> Result<()> {
    let Some(factors) = SCALE_ENDINGS.iter().find_map(|ending| tensors.0.remove(&format!("{name}{ending}"))) else {
        return Ok(());
    };
    // It is gone if it was the scales of another tensor.
    let Some(codes) = tensors.0.get_mut(name) else { return Ok(()) };
    let are_floats = matches!(factors.pieces[0].encoding, Encoding::Plain);
    let (&[ref stack @ .., rows @ 1..=usize::MAX, cols @ 1..=usize::MAX], true) = (&codes.shape[..], are_floats) else {
        return Err(misfit(name, codes, &factors));
    };
    let matrices: usize = stack.iter().product();
    let count: usize = factors.shape.iter().product();
    let mut block_sizes = block_size.into_iter().chain([[rows, cols], [1, cols]]);
    let fits = |&[down, across]: &[usize; 2]| matrices * rows.div_ceil(down) * cols.div_ceil(across) == count;
    let Some([block_rows, block_cols]) = block_sizes.find(fits) else { return Err(misfit(name, codes, &factors)) };
    let piece = &mut codes.pieces[0];
    let scales = Fp8Scales { start: piece.offset, rows, cols, block_rows, block_cols: block_cols.min(cols), factors };
    piece.encoding = Encoding::Fp8(Some(Arc::new(scales)));
    Ok(())
}
