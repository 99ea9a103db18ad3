//! Loading, in two parts, so that a catalog can make room between them.

use std::sync::{Arc, Mutex};

use tallow_kernels::cpu::Team;
use tallow_models::source::{Source, locate};
use tallow_models::{Definition, Quant};

use super::{Info, Loaded, Model, Tokens, window};
use crate::engine::Engine;
use crate::kv::{Allowance, Kv, Room};
use crate::scheduler::{Cost, Desk, Scheduler};
use crate::{Error, Options, Plan, Result, Tokenizer, exec, host};

/// Finds or downloads a model's files, and tells what to quantize them to.
pub(crate) fn open(model: &str, options: &Options) -> Result<(Source, Option<Quant>)> {
    let location = locate(model, &|download| options.progress.report(download))?;
    Ok((Source::open(&location.path)?, options.quant.or(location.quant)))
}

/// A model whose header has been read and checked.
pub(crate) struct Blueprint {
    source: Source,
    definition: Definition,
    options: Options,
}

impl Blueprint {
    pub fn read(model: &str, options: Options) -> Result<Blueprint> {
        let (source, quant) = open(model, &options)?;
        let definition = Definition::read(&source, quant)?;
        definition.log_conversion(quant.is_some());
        options.sampling.validate(definition.graph.vocabulary()).map_err(Error::Invalid)?;
        Ok(Blueprint { source, definition, options })
    }

    /// Other processes may have taken memory since the engine started.
    fn plan(&self, engine: &Engine) -> Result<Plan> {
        let room = *engine.budget.room();
        let memory = room.memory.min(host::room(&self.options).memory);
        Plan::within(&self.definition, &self.options, Room { memory, ..room })
    }

    /// Whether it fits beside the engine's other models with a window of `useful` tokens, or with the one that it would
    /// have alone. An error means that it would not fit even then.
    pub fn fits(&self, engine: &Engine, useful: usize) -> Result<bool> {
        let alone = Plan::within(&self.definition, &self.options, engine.whole_room)?;
        Ok(self.plan(engine).is_ok_and(|plan| plan.window >= alone.window.min(useful)))
    }

    pub fn load(self, engine: Arc<Engine>) -> Result<Model> {
        let plan = self.plan(&engine)?;
        let Blueprint { source, definition, options } = self;
        let (graph, info) = (&definition.graph, Info::new(&definition, &options));
        plan.log_window(&definition, &options);
        // The slabs of streams that the pool has no room for are never all in use.
        let fixed =
            (plan.weights_bytes + plan.arena_bytes).min(engine.budget.room().memory.saturating_sub(plan.kv_bytes));
        let allowance =
            Allowance::new(engine.budget.clone(), fixed, plan.page_bytes, (plan.kv_bytes / plan.page_bytes) as usize);
        window::claim(&allowance, plan.window)?;
        let tokens = Arc::new(Tokens { tokenizer: Tokenizer::read(&source, &options)?, logits: info.vocabulary });
        drop(source);

        let read_rows = |weight: &_, rows, out: &mut _| Ok(definition.read_rows(weight, rows, out)?);
        // The engine's own team may be stepping other models.
        let executor = exec::load(graph, &read_rows, &Team::new(plan.threads), &options)?;
        let (kv, desk) = (Kv::new(executor, allowance.clone(), plan.parallel), Desk::new(&options));
        let loaded = Loaded {
            engine: engine.attach(Scheduler::new(kv, tokens.clone(), Cost::of(graph), desk.clone(), &options)),
            transfers: (0..plan.parallel).map(|_| Mutex::new(())).collect(),
            window: plan.window.into(),
            reloads: 0.into(),
            desk,
            allowance,
            tokens,
            definition,
            info,
            plan,
            options,
        };
        Ok(Model { loaded: Arc::new(loaded), lease: None })
    }
}
