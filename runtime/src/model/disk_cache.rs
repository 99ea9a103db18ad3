//! Giving a model its cache on disk.

use std::sync::Arc;

use tallow_models::Definition;

use super::slots::arithmetic;
use crate::disk::{self, Link, ModelIdentity};
use crate::exec::cache_shape::token_bytes;
use crate::exec::{Placement, Pool};
use crate::{Options, Plan};

/// The version of the executors' own layouts of pages and states, which the files have. It must change when one of them does.
const LAYOUT_VERSION: u32 = 1;

/// None if the options ask for no such cache, or if the model cannot have one. That is logged, and is no error.
pub(super) fn start(
    definition: &Arc<Definition>,
    draft: Option<&Definition>,
    options: &Options,
    plan: &Plan,
) -> Option<Link> {
    let folder = options.cache_dir.as_ref()?;
    if definition.embedding.is_some_and(|embedding| embedding.bidirectional) {
        return None;
    }
    if plan.placement == Placement::Candle {
        tracing::warn!("there is no cache on disk, since the pages of Candle's kernels are not exact");
        return None;
    }
    let started = definition.stamp().map_err(Into::into).and_then(|stamp| {
        let to_hash = definition.clone();
        let model = ModelIdentity {
            name: definition.name.clone(),
            stamp,
            fingerprint: Box::new(move || Ok(to_hash.fingerprint_for_any_scales()?)),
            arithmetic: describe_pages(definition, draft, options, plan),
        };
        disk::start(folder, options.cache_disk, model)
    });
    started.inspect_err(|cause| tracing::warn!("there is no cache on disk: {cause}")).ok()
}

/// All that decides the bytes of a page or a state, besides the model's fingerprint and the tokens.
fn describe_pages(definition: &Definition, draft: Option<&Definition>, options: &Options, plan: &Plan) -> String {
    let scales = Vec::from_iter(options.loras.iter().map(|lora| lora.scale.to_bits()));
    let mut description = format!("{LAYOUT_VERSION} {} {} {scales:?}", arithmetic(options, plan), options.cache_type);
    // A draft model and an MTP head have their parts of each page. Those change no answer, so only their sizes matter.
    for own in [Some(definition), draft].into_iter().flatten() {
        let cache = &own.running_graph().cache;
        let sizes = Pool::ALL.map(|pool| token_bytes(cache, pool, options.cache_type));
        description += &format!(" {sizes:?} {}", cache.state_bytes());
    }
    description
}
