//! The list in which a request, or `POST /lora-adapters`, gives LoRA adapters their scales.

use serde::Deserialize;
use tallow::Model;

use crate::api::failure::Failure;

#[derive(Deserialize)]
pub struct LoraScale {
    id: usize,
    scale: f32,
}

impl LoraScale {
    /// A scale for each of the model's adapters. As in llama-server, one that is not listed is off.
    pub fn resolve(listed: &[LoraScale], model: &Model) -> Result<Vec<f32>, Failure> {
        let mut scales = vec![0.0; model.loras().len()];
        for &LoraScale { id, scale } in listed {
            let unknown = || Failure::invalid(format!("there is no LoRA adapter {id}. /lora-adapters lists the ids."));
            *scales.get_mut(id).ok_or_else(unknown)? = scale;
        }
        Ok(scales)
    }
}
