//! The scales of a model's LoRA adapters, which each request may choose for itself.
//!
//! The scale that an adapter is loaded with is multiplied into its weights. A stream's *gain* is what it takes to get
//! from there to its own scale, so at the loaded scale it is exactly 1, and changes no bit.

use std::sync::PoisonError;

use tallow_models::source::scale_in_weights;

use super::Model;
use crate::kv::AdapterGains;
use crate::{Error, Lora, Result};

impl Model {
    /// Its adapters, with the scales of a request that names none.
    pub fn loras(&self) -> Vec<Lora> {
        let scales = self.inner.lora_scales.lock().unwrap_or_else(PoisonError::into_inner);
        self.inner.options.loras.iter().zip(&*scales).map(|(lora, &scale)| Lora::new(&lora.path, scale)).collect()
    }

    /// Changes the scales of later requests that name none. There must be one for each of [`Model::loras`].
    pub fn set_lora_scales(&self, scales: &[f32]) -> Result<()> {
        self.check_lora_scales(scales)?;
        self.inner.lora_scales.lock().unwrap_or_else(PoisonError::into_inner).copy_from_slice(scales);
        Ok(())
    }

    fn check_lora_scales(&self, scales: &[f32]) -> Result<()> {
        let adapters = self.inner.options.loras.len();
        if scales.len() != adapters {
            let given = scales.len();
            return Err(Error::Invalid(format!(
                "there are {given} LoRA scales for {adapters} adapters. Give one each."
            )));
        }
        match scales.iter().find(|scale| !scale.is_finite()) {
            Some(scale) => Err(Error::Invalid(format!("a LoRA scale is {scale}, but must be finite."))),
            None => Ok(()),
        }
    }

    pub(super) fn adapter_gains(&self, asked: Option<&[f32]>) -> Result<AdapterGains> {
        let scales = asked.map_or_else(|| self.loras().iter().map(|lora| lora.scale).collect(), <[f32]>::to_vec);
        self.check_lora_scales(&scales)?;
        let loaded = &self.inner.options.loras;
        let gain = |lora: &Lora, scale: f32| scale / scale_in_weights(lora.scale);
        let gains = Vec::from_iter(loaded.iter().zip(scales).map(|(lora, scale)| gain(lora, scale)));
        let as_loaded = Vec::from_iter(loaded.iter().map(|lora| gain(lora, lora.scale)));
        Ok(AdapterGains::new(&gains, &as_loaded))
    }
}
