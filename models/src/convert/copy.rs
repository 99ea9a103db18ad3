//! The copy that is kept of weights which are quantized on load, so that the next start only reads them.
//!
//! It is a GGUF file with a *stamp* of what it was made from. One that is missing, cut short or has another stamp is made
//! anew. Settings and the tokenizer always come from the model itself.

use std::path::Path;

use rayon::ThreadPool;
use sha2::{Digest, Sha256};

use super::{commit, items, settings, writer};
use crate::error::{Error, Result};
use crate::source::{Source, Value};
use crate::{Definition, Network};

const STAMP: &str = "tallow.copy_of";
/// It changes whenever the same files would be quantized to other bytes.
const VERSION: u32 = 1;
/// Fewer values are quantized in no time.
const WORTH_KEEPING: usize = 1 << 25;

fn digest(text: String) -> String {
    crate::source::hex(&Sha256::digest(text)[..8])
}

impl Definition {
    /// Has the weights come from their copy in `folder`, and makes that first if need be. If that fails, it only warns.
    pub fn keep_copy(&mut self, source: &Source, folder: &Path, pool: &ThreadPool) {
        let Some(quant) = self.quant else { return };
        let place = digest(format!("{:?}", source.path().canonicalize().ok()));
        let name = self.name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let parts = [(&mut self.text, crate::arch::gguf_name(&self.architecture))].into_iter();
        for (network, architecture) in parts.chain(self.vision.iter_mut().map(|vision| (&mut vision.encoder, "clip"))) {
            let quantized = network
                .graph
                .weights
                .iter()
                .filter(|weight| weight.format.block_len() > 1 && weight.format != network.stored(weight).format);
            if quantized.map(|weight| weight.rows * weight.cols).sum::<usize>() < WORTH_KEEPING {
                continue;
            }
            let (path, stamp) = (folder.join(format!("{name}-{architecture}-{quant}-{place}.gguf")), stamp(network));
            let kept = network.read_from(&path, &stamp).or_else(|_| {
                tracing::info!("a quantized copy is kept as {}, for the next start", path.display());
                std::fs::create_dir_all(folder).map_err(|cause| Error::io(folder, cause))?;
                let mut own = settings(architecture, network, quant);
                own.push((STAMP.into(), Value::Text(stamp.clone())));
                commit(writer::write(&path, &own, &items(network), pool, &|_, _, _| ())?)?;
                network.read_from(&path, &stamp)
            });
            if let Err(cause) = kept {
                tracing::warn!("no quantized copy is kept: {cause}");
            }
        }
    }
}

fn stamp(network: &Network) -> String {
    let describe = |(id, ..): &(crate::graph::WeightId, _, _)| {
        let weight = &network.graph.weights[id.0];
        let (file, offset) = &network.stored(weight).pieces[0];
        digest(format!("{weight:?} {offset} {} {:?}", file.len(), file.modified()))
    };
    format!("{VERSION} {}", digest(network.notes.tensors.iter().map(describe).collect()))
}

impl Network {
    fn read_from(&mut self, path: &Path, stamp: &str) -> Result<()> {
        let source = Source::open(path)?;
        if source.gguf().map(|header| header.get(STAMP)).transpose()?.flatten() != Some(stamp) {
            return Err(Error::corrupt(path, "it is a copy of other weights"));
        }
        let tensors = source.tensors()?;
        for (id, name, shape) in &self.notes.tensors {
            let weight = &self.graph.weights[id.0];
            let fits = |tensor: &&crate::source::Tensor| {
                (tensor.format, &tensor.shape, tensor.cols()) == (weight.format, shape, weight.cols)
            };
            let copy = tensors.get(name).filter(|_| weight.format.block_len() > 1).filter(fits);
            self.copy
                .entry(weight.name.clone())
                .or_default()
                .extend(copy.map(|copy| (weight.transform.clone(), copy.clone())));
        }
        Ok(())
    }
}
