//! A model's LoRA adapters, and their scales, which each request may choose for itself.
//!
//! The scale that an adapter is loaded with is multiplied into its weights. A stream's *gain* is what it takes to get
//! from there to its own scale, so at the loaded scale it is exactly 1. A gain of 0 changes no bit of the model's own
//! output, which is why an adapter can join the graph while streams run.

mod change;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use change::Changer;
pub(super) use change::Origin;
use tallow_models::Definition;
use tallow_models::source::scale_in_weights;

use super::Model;
use crate::kv::AdapterGains;
use crate::{Error, Lora, Options, Result};

/// An adapter that requests may use.
struct Listed {
    /// With the scale of a request that names none.
    lora: Lora,
    loaded_scale: f32,
    /// Which of a stream's gains is its own.
    index: usize,
    /// A hash of its weights, unless the model was loaded with it.
    digest: Option<[u8; 32]>,
    /// See [`AdapterGains::in_use`].
    refcount: Arc<()>,
}

pub(super) struct Loras {
    listed: Mutex<Vec<Listed>>,
    /// It is held for the whole of a load or a drop, and requests do not wait for it.
    changer: Mutex<Changer>,
}

impl Loras {
    pub fn new(definition: &Definition, options: &Options, origin: Origin) -> Loras {
        let changer = Changer::new(definition, origin);
        let mut listed = Vec::new();
        for (index, (lora, refcount)) in options.loras.iter().zip(changer.refcounts()).enumerate() {
            listed.push(Listed { lora: lora.clone(), loaded_scale: lora.scale, index, digest: None, refcount });
        }
        Loras { listed: Mutex::new(listed), changer: Mutex::new(changer) }
    }

    fn listed(&self) -> MutexGuard<'_, Vec<Listed>> {
        self.listed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn check_scales(scales: &[f32], adapters: usize) -> Result<()> {
    if scales.len() != adapters {
        let given = scales.len();
        return Err(Error::Invalid(format!("there are {given} LoRA scales for {adapters} adapters. Give one each.")));
    }
    match scales.iter().find(|scale| !scale.is_finite()) {
        Some(scale) => Err(Error::Invalid(format!("a LoRA scale is {scale}, but must be finite."))),
        None => Ok(()),
    }
}

impl Model {
    /// Its adapters, with the scales of a request that names none.
    pub fn loras(&self) -> Vec<Lora> {
        self.inner.loras.listed().iter().map(|listed| listed.lora.clone()).collect()
    }

    /// Changes the scales of later requests that name none. There must be one for each of [`Model::loras`].
    pub fn set_lora_scales(&self, scales: &[f32]) -> Result<()> {
        let mut listed = self.inner.loras.listed();
        check_scales(scales, listed.len())?;
        for (listed, &scale) in listed.iter_mut().zip(scales) {
            listed.lora.scale = scale;
        }
        Ok(())
    }

    pub(super) fn adapter_gains(&self, asked: Option<&[f32]>) -> Result<AdapterGains> {
        let listed = self.inner.loras.listed();
        let scales = asked.map_or_else(|| listed.iter().map(|listed| listed.lora.scale).collect(), <[f32]>::to_vec);
        check_scales(&scales, listed.len())?;
        let all =
            listed.iter().zip(scales).map(|(listed, scale)| (listed, scale / scale_in_weights(listed.loaded_scale)));
        let used = Vec::from_iter(all.filter(|(_, gain)| *gain != 0.0));

        // The adapters that the model was loaded with have the first indices, which no other ever takes.
        let loaded_with = &self.inner.options.loras;
        let as_loaded = Vec::from_iter(loaded_with.iter().map(|lora| lora.scale / scale_in_weights(lora.scale)));
        let mut first_gains = vec![0.0; loaded_with.len()];
        for (listed, gain) in used.iter().filter(|(listed, _)| listed.digest.is_none()) {
            first_gains[listed.index] = *gain;
        }
        let mut gains = AdapterGains::new(&first_gains, &as_loaded);
        for (listed, gain) in used {
            if let Some(digest) = &listed.digest {
                gains.add(listed.index, gain, digest);
            }
            gains.in_use.push(Arc::clone(&listed.refcount));
        }
        Ok(gains)
    }
}
