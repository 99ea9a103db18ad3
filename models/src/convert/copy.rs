//! The copy that is kept of weights which are quantized on load, so that the next start only reads them.
//!
//! It is a GGUF file with a *stamp*: a hash of what it was made from. A copy that is missing, cut short or has another
//! stamp is made anew. Settings and the tokenizer always come from the model itself.

use std::path::Path;

use rayon::ThreadPool;
use sha2::{Digest, Sha256};

use super::{commit, items, settings, writer};
use crate::blocks::whole_shape;
use crate::definition::CopiedWeight;
use crate::error::{Error, Result};
use crate::source::{Piece, Source, Tensor, Value};
use crate::{Definition, Network, Quant};

const STAMP_KEY: &str = "tallow.copy_of";
/// This must change whenever the same files would be quantized to other bytes.
const VERSION: u32 = 1;
/// A network with fewer values to quantize gets no copy, because quantizing them takes no time.
const MIN_VALUES: usize = 1 << 25;

fn digest(text: String) -> String {
    crate::source::hex(&Sha256::digest(text)[..8])
}

impl Definition {
    /// Makes the weights come from their quantized copy in `folder`, and writes that first if need be. If this fails,
    /// it only warns.
    pub fn keep_copy(&mut self, source: &Source, folder: &Path, pool: &ThreadPool) {
        let Some(quant) = self.quant else { return };
        let path_hash = digest(format!("{:?}", source.path().canonicalize().ok()));
        let name = self.name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let keep = |network: &mut Network, architecture: &str| {
            if network.values_to_quantize() < MIN_VALUES {
                return;
            }
            let path = folder.join(format!("{name}-{architecture}-{quant}-{path_hash}.gguf"));
            if let Err(cause) = network.use_or_write_copy(folder, &path, architecture, quant, pool) {
                tracing::warn!("no quantized copy is kept: {cause}");
            }
        };
        keep(&mut self.text, crate::arch::gguf_name(&self.architecture));
        if let Some(vision) = &mut self.vision {
            keep(&mut vision.encoder, "clip");
        }
    }
}

impl Network {
    fn values_to_quantize(&self) -> usize {
        let mut values = 0;
        for weight in &self.graph.weights {
            if weight.format.block_len() > 1 && weight.format != self.stored(weight).format {
                values += weight.rows * weight.cols;
            }
        }
        values
    }

    /// It covers how each weight is made, and its tensor's offset and its file's size and modification time.
    fn stamp(&self) -> String {
        let mut digests = String::new();
        for tensor in &self.record.tensors {
            let weight = &self.graph.weights[tensor.weight.0];
            let Piece { file, offset, .. } = &self.stored(weight).pieces[0];
            digests += &digest(format!("{weight:?} {offset} {} {:?}", file.len(), file.modified()));
        }
        format!("{VERSION} {}", digest(digests))
    }

    fn use_or_write_copy(
        &mut self,
        folder: &Path,
        path: &Path,
        architecture: &str,
        quant: Quant,
        pool: &ThreadPool,
    ) -> Result<()> {
        let stamp = self.stamp();
        if self.use_copy(path, &stamp).is_ok() {
            return Ok(());
        }
        tracing::info!("a quantized copy is kept as {}, for the next start", path.display());
        std::fs::create_dir_all(folder).map_err(|cause| Error::io(folder, cause))?;
        let mut header = settings(architecture, self, quant);
        header.push((STAMP_KEY.into(), Value::Text(stamp.clone())));
        commit(writer::write(path, &header, &items(self), pool, &|_, _, _| ())?)?;
        self.use_copy(path, &stamp)
    }

    /// Only quantized weights come from the copy, and only where it has them in the right format and shape.
    fn use_copy(&mut self, path: &Path, stamp: &str) -> Result<()> {
        let source = Source::open(path)?;
        let found_stamp = match source.gguf() {
            Some(header) => header.get(STAMP_KEY)?,
            None => None,
        };
        if found_stamp != Some(stamp) {
            return Err(Error::corrupt(path, "it is a copy of other weights"));
        }
        let tensors = source.tensors()?;
        for parts in self.record.whole_tensors() {
            let Some(whole) = tensors.get(&parts[0].name).filter(|whole| whole.shape == whole_shape(parts)) else {
                continue;
            };
            let mut values_before = 0;
            for part in parts {
                let weight = &self.graph.weights[part.weight.0];
                let is_quantized = weight.format.block_len() > 1;
                if is_quantized && whole.format == weight.format && whole.cols() == weight.cols {
                    let pieces = vec![whole.pieces[0].skipping(whole.format, values_before)];
                    let tensor = Tensor { pieces, shape: part.shape.clone(), format: whole.format };
                    let copy = CopiedWeight { transform: weight.transform.clone(), tensor };
                    self.copy.entry(weight.name.clone()).or_default().push(copy);
                }
                values_before += weight.rows * weight.cols;
            }
        }
        Ok(())
    }
}
