//! The weights of a transformers folder: `model.safetensors`, or the shards that its index names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::{Dtype, Metadata};
use serde::Deserialize;
use tallow_kernels::formats::Format;

use super::file::{OpenFile, read_json, recognize};
use super::{Encoding, Piece, Tensor, Tensors, quantized};
use crate::error::{Error, Result, quoted};

pub(crate) const SINGLE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) fn tensors(folder: &Path) -> Result<Tensors> {
    let mut tensors = Tensors::default();
    if folder.join(SINGLE).exists() {
        tensors.add_file(read_header(&folder.join(SINGLE))?)?;
    } else if folder.join(INDEX).exists() {
        for name in shard_names(&folder.join(INDEX))? {
            let path = folder.join(name);
            super::check_shard_exists(&path)?;
            tensors.add_file(read_header(&path)?)?;
        }
    } else {
        return Err(Error::NotFound(format!(
            "{} has no weights: neither {SINGLE} nor {INDEX} is there. \
             Download them, or save a PyTorch checkpoint as safetensors.",
            folder.display()
        )));
    }
    quantized::join(tensors, folder)
}

pub(crate) fn file(path: &Path) -> Result<Tensors> {
    let mut tensors = Tensors::default();
    tensors.add_file(read_header(path)?)?;
    quantized::check_no_bytes(tensors)
}

/// The files that an index names, which all lie beside it.
pub(super) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
    match names.iter().find(|name| !super::is_file_name(name)) {
        Some(name) => Err(Error::corrupt(index, format_args!("shard {} is not a file beside it", quoted(name)))),
        None => Ok(names),
    }
}

/// The file is a little-endian `u64`, that many bytes of JSON, and the data.
fn read_header(path: &Path) -> Result<Vec<(String, Tensor)>> {
    let file = Arc::new(OpenFile::open(path)?);
    let start = file.start()?;
    let len = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let Some(len) = len.filter(|&len| len <= MAX_HEADER_BYTES && start.get(8) == Some(&b'{')) else {
        let not_safetensors = || Error::corrupt(path, "it does not begin as a safetensors file does");
        return Err(recognize(path, &start, "a safetensors file").unwrap_or_else(not_safetensors));
    };
    if 8 + len > file.len() {
        return Err(Error::cut_short(path, "it ends inside its header"));
    }
    let mut json = vec![0; len as usize];
    file.read_at(8, &mut json)?;
    let header: Metadata = serde_json::from_slice(&json).map_err(|cause| {
        Error::corrupt(path, format_args!("its header is invalid ({})", quoted(&cause.to_string())))
    })?;
    let infos: BTreeMap<_, _> = header.tensors().into_iter().collect();
    let mut tensors = Vec::new();
    for (name, info) in infos {
        // Older checkpoints of GPT-2 store the causal mask, as floats, bytes or booleans.
        if name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") {
            continue;
        }
        let (format, encoding) = match info.dtype {
            Dtype::F32 => (Format::F32, Encoding::Plain),
            Dtype::F16 => (Format::F16, Encoding::Plain),
            Dtype::BF16 => (Format::BF16, Encoding::Plain),
            Dtype::F8_E4M3 => (Format::F32, Encoding::Fp8(None)),
            Dtype::U8 => (Format::F32, Encoding::Bytes),
            // Older checkpoints of BERT store a list of the positions.
            Dtype::I64 if name.ends_with("position_ids") => continue,
            // Gemma 4's drafter can group its tokens, so as to skip most logits. Tallow computes them all.
            Dtype::I64 if name.ends_with("token_ordering") => continue,
            other => {
                let what = format_args!("tensor type {other} (in {})", quoted(&name));
                return Err(Error::unsupported(path, what, quantized::WAY_OUT));
            }
        };
        let offset = (8 + len).saturating_add(info.data_offsets.0 as u64);
        let pieces = vec![Piece { file: file.clone(), offset, encoding }];
        tensors.push((name, Tensor { pieces, shape: info.shape.clone(), format }));
    }
    Ok(tensors)
}
