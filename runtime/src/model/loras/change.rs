//! Loading and dropping adapters while a model serves.
//!
//! The graph is built again from the model's header, on the caller's thread. Between two steps, the executor then takes
//! that graph and packs the new adapter's weights.

use std::path::PathBuf;
use std::sync::{Arc, PoisonError};

use sha2::{Digest, Sha256};
use tallow_models::Definition;
use tallow_models::source::{Adapter, Source};

use super::{Listed, check_scales};
use crate::exec::{GraphChange, NewWeight};
use crate::files::Bytes;
use crate::memory::{Allowance, host};
use crate::model::speculation;
use crate::{Error, Lora, Model, Quant, Result};

/// What a model's definition was read from.
pub(in crate::model) struct Origin {
    pub path: PathBuf,
    pub quant: Option<Quant>,
}

/// An adapter that the executor's graph has.
#[derive(Clone)]
struct InGraph {
    adapter: Adapter,
    /// The list of adapters has a clone of it, and so has each stream that uses the adapter.
    refcount: Arc<()>,
    /// Its share of the engine's memory, unless the model's plan counts it.
    _memory: Option<Arc<Allowance>>,
}

pub(super) struct Changer {
    origin: Origin,
    in_graph: Vec<InGraph>,
    next_serial: usize,
}

impl Changer {
    pub fn new(definition: &Definition, origin: Origin) -> Changer {
        let adapters = definition.adapters.iter().cloned();
        let in_graph =
            Vec::from_iter(adapters.map(|adapter| InGraph { adapter, refcount: Arc::default(), _memory: None }));
        Changer { origin, next_serial: in_graph.len(), in_graph }
    }

    pub fn refcounts(&self) -> impl Iterator<Item = Arc<()>> {
        self.in_graph.iter().map(|own| Arc::clone(&own.refcount))
    }

    /// Those that are listed, or that a stream still uses.
    fn needed(&self) -> Vec<InGraph> {
        self.in_graph.iter().filter(|own| Arc::strong_count(&own.refcount) > 1).cloned().collect()
    }
}

impl Model {
    /// Adds an adapter to the end of [`Model::loras`], and returns its index there. Later requests get it at `lora.scale`,
    /// and those that have begun go on without it, to the bit. After an error, nothing has changed.
    ///
    /// It blocks while the adapter and the model's header are read. The adapter's files may then be written again or removed.
    /// Candle's kernels cannot do this.
    pub fn load_lora(&self, lora: Lora) -> Result<usize> {
        check_scales(&[lora.scale], 1)?;
        let mut changer = self.inner.loras.changer.lock().unwrap_or_else(PoisonError::into_inner);
        let mut in_graph = changer.needed();
        let is_free = |index: &usize| in_graph.iter().all(|own| own.adapter.index != *index);
        let index = (self.inner.options.loras.len()..).find(is_free).expect("the range has no end");
        let adapter = Adapter::read(&lora.path, lora.scale, index, changer.next_serial)?;
        changer.next_serial += 1;

        let adapters = in_graph.iter().map(|own| own.adapter.clone()).chain([adapter.clone()]);
        let definition = self.redefine(&changer.origin, adapters.collect())?;
        let mut new_weights = Vec::new();
        let mut digest = Sha256::new();
        for weight in &definition.text.graph.weights {
            let Some(name) = adapter.own_name(&weight.name) else { continue };
            let new = NewWeight::read(&definition.text, weight)?;
            // Even at a gain of 0, such a value would reach every stream.
            if !new.is_finite() {
                return Err(Error::Corrupt(format!("{name} in {} holds NaN or infinity.", lora.path.display())));
            }
            digest.update(format!("{name} {} {} {}", weight.rows, weight.cols, weight.format));
            digest.update(&new.bytes);
            new_weights.push(new);
        }
        let bytes = new_weights.iter().map(|new| new.bytes.len() as u64).sum();
        let memory = self.reserve_for_adapter(bytes)?;
        self.change_graph(&definition, new_weights)?;

        let refcount = Arc::new(());
        in_graph.push(InGraph { adapter, refcount: Arc::clone(&refcount), _memory: Some(memory) });
        changer.in_graph = in_graph;
        let mut listed = self.inner.loras.listed();
        listed.push(Listed { loaded_scale: lora.scale, lora, index, digest: Some(digest.finalize().into()), refcount });
        Ok(listed.len() - 1)
    }

    /// Takes the adapter with this index out of [`Model::loras`], so that those after it move up. Requests that have begun
    /// with it finish with it. If there are any, its memory is freed by the first load or drop after they end.
    pub fn drop_lora(&self, index: usize) -> Result<()> {
        let mut changer = self.inner.loras.changer.lock().unwrap_or_else(PoisonError::into_inner);
        let mut listed = self.inner.loras.listed();
        if index >= listed.len() {
            return Err(Error::Invalid(format!("there is no LoRA adapter {index}. The model has {}.", listed.len())));
        }
        listed.remove(index);
        drop(listed);

        let in_graph = changer.needed();
        if in_graph.len() < changer.in_graph.len() {
            let definition = self.redefine(&changer.origin, in_graph.iter().map(|own| own.adapter.clone()).collect());
            match definition.and_then(|definition| self.change_graph(&definition, Vec::new())) {
                Ok(()) => changer.in_graph = in_graph,
                Err(cause) => tracing::warn!("the adapter is off, but its memory is not freed: {cause}"),
            }
        }
        Ok(())
    }

    fn reserve_for_adapter(&self, bytes: u64) -> Result<Arc<Allowance>> {
        let budget = self.inner.engine.budget();
        let left = budget.room().memory;
        if bytes > left {
            let [size, left] = [bytes, left].map(Bytes);
            return Err(Error::OutOfMemory(format!(
                "the adapter takes {size}, but {left} are left. Lower Options::kv_memory."
            )));
        }
        Ok(Allowance::new(budget, bytes, 1, 0))
    }

    /// The model's definition with these adapters in place of its own.
    fn redefine(&self, origin: &Origin, adapters: Vec<Adapter>) -> Result<Definition> {
        let options = &self.inner.options;
        let source = Source::open_with(&origin.path, &options.overrides)?;
        let mut definition = Definition::with_adapters(&source, origin.quant, adapters)?;
        let running = self.inner.definition.running_graph();
        if running.head.is_some() {
            speculation::add_head_or_read_model(&mut definition, &source, origin.quant, options)?;
        }
        if definition.running_graph().cache != running.cache {
            return Err(Error::files_changed());
        }
        Ok(definition)
    }

    fn change_graph(&self, definition: &Definition, new_weights: Vec<NewWeight>) -> Result<()> {
        let graph = definition.running_graph().clone();
        let options = self.inner.options.clone();
        self.inner.engine.with_executor(move |executor| {
            host::with_thread_pool(&options, |threads| {
                executor.change_graph(GraphChange {
                    graph: &graph,
                    new_weights: &new_weights,
                    options: &options,
                    threads,
                })
            })
        })
    }
}
