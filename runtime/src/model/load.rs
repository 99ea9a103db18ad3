//! Loading, in two parts, so that a catalog can make room between them.

use std::sync::{Arc, Mutex, Once};

use rayon::ThreadPool;
use tallow_models::Definition;
use tallow_models::graph::Weight;
use tallow_models::source::{Location, Source, locate};

use super::draft::DraftModel;
use super::{Info, Loaded, Model, Tokens, window};
use crate::engine::Engine;
use crate::exec::Capacity;
use crate::kv::KvCache;
use crate::memory::host;
use crate::memory::{Allowance, Room};
use crate::scheduler::{AdmissionControl, DraftSource, Drafter, ModelParts, PrefillCost, Scheduler, Vision};
use crate::{Device, Error, Options, Plan, Result, Speculation, Tokenizer, exec};

/// An encoder's inputs are short and keep nothing, so it takes many to fill a step.
const ENCODER_SLOTS: usize = 16;

/// Finds or downloads a model's files.
pub(crate) fn find(model: &str, options: &Options) -> Result<Location> {
    Ok(locate(model, &|download| options.progress.report(download))?)
}

impl Plan {
    /// The plan that [`Model::load`] would follow now, or the error with which it would refuse. It reads only the
    /// model's header.
    pub fn of(model: &str, options: &Options) -> Result<Plan> {
        options.validate()?;
        let blueprint = Blueprint::read(&find(model, options)?, options.clone())?;
        let plan = blueprint.plan_within(host::room(options)?)?;
        blueprint.log(&plan);
        Ok(plan)
    }
}

/// A model whose headers have been read and checked.
pub(crate) struct Blueprint {
    source: Source,
    pub definition: Definition,
    draft: Option<DraftModel>,
    pub options: Options,
    /// Whether the user chose its precision.
    quant_asked: bool,
}

impl Blueprint {
    pub fn read(location: &Location, mut options: Options) -> Result<Blueprint> {
        let (source, quant) = (Source::open(&location.path)?, options.quant.or(location.quant));
        let loras = Vec::from_iter(options.loras.iter().map(|lora| (lora.path.as_path(), lora.scale)));
        let mut definition = Definition::adapted(&source, quant, &loras)?;
        if let Some(given) = &options.projector {
            definition.add_projector(given)?;
        } else if let Some(found) = &location.projector
            && let Err(cause) = definition.add_found_projector(&source, found)
        {
            tracing::warn!("the model will take only text: {cause}");
        }
        if let Some(vision) = &mut definition.vision {
            vision.processor.most_tokens = options.image_max_tokens.unwrap_or(usize::MAX);
        }
        options.sampling.validate(definition.text.graph.vocabulary()).map_err(Error::Invalid)?;
        if definition.embedding.is_some() || definition.text.graph.learns_positions() {
            options.window = options.window.map(|window| window.min(definition.trained_window));
        }
        if let Some(kind) = definition.embedding {
            options.parallel = options.parallel.max(if kind.bidirectional { ENCODER_SLOTS } else { 0 });
        }
        options.cache_type = exec::usable_cache_type(&definition, &options);
        let draft = DraftModel::read(&definition, &options)?;
        Ok(Blueprint { source, definition, draft, options, quant_asked: quant.is_some() })
    }

    pub fn draft(&self) -> Option<&Definition> {
        self.draft.as_ref().map(|draft| &draft.definition)
    }

    fn drafter(&self) -> Option<Drafter> {
        if self.options.speculation == Speculation::Off {
            return None;
        }
        // A step of one token waits for memory, so its time follows the size of the weights.
        let bytes = |own: &Definition| own.text.graph.weights.iter().map(Weight::bytes).sum::<usize>() as f32;
        let source = self.draft().map_or(DraftSource::Ngram, |draft| DraftSource::Model {
            step_cost: bytes(draft) / bytes(&self.definition),
            output_width: draft.text.graph.outputs(),
        });
        // A CPU does the sums of about five more tokens in that time, and a GPU of twenty.
        let token_cost = if matches!(self.options.device, Device::Cuda(_)) { 0.05 } else { 0.2 };
        Some(Drafter { source, max_len: self.options.draft_max, token_cost })
    }

    /// Says what loading it by this plan would convert or cut.
    pub fn log(&self, plan: &Plan) {
        self.definition.log_conversion(self.quant_asked);
        plan.log_window(&self.definition, &self.options);
    }

    fn plan_within(&self, room: Room) -> Result<Plan> {
        Plan::within(room, &self.definition, self.draft(), &self.options)
    }

    /// Other processes may have taken memory since the engine started.
    fn plan(&self, engine: &Engine) -> Result<Plan> {
        let room = *engine.budget.room();
        let memory = room.memory.min(host::room(&self.options)?.memory);
        self.plan_within(Room { memory, ..room })
    }

    /// Whether it fits beside the engine's other models with a window of `useful` tokens, or with the one that it would
    /// have alone. An error means that it would not fit even then.
    pub fn fits(&self, engine: &Engine, useful: usize) -> Result<bool> {
        let alone = self.plan_within(engine.whole_room)?;
        Ok(self.plan(engine).is_ok_and(|plan| plan.window >= alone.window.min(useful)))
    }

    pub fn load(self, engine: Arc<Engine>) -> Result<Model> {
        host::with_thread_pool(&self.options.clone(), |pool| self.load_on(engine, pool))
    }

    fn load_on(self, engine: Arc<Engine>, pool: &ThreadPool) -> Result<Model> {
        let plan = self.plan(&engine)?;
        self.log(&plan);
        let drafter = self.drafter();
        let Blueprint { source, mut definition, draft, options, .. } = self;
        options.quantized_copies.iter().for_each(|folder| definition.keep_copy(&source, folder, pool));
        let (graph, info) = (&definition.text.graph, Info::new(&definition, &options));
        // The slabs of streams that the pool has no room for are never all in use.
        let fixed = (plan.total_bytes - plan.kv_bytes).min(engine.budget.room().memory.saturating_sub(plan.kv_bytes));
        let pages = (plan.kv_bytes / plan.page_bytes) as usize;
        let allowance = Allowance::new(engine.budget.clone(), fixed, plan.page_bytes, pages);
        // A GPU's pool is taken whole.
        let on_gpu = matches!(options.device, Device::Cuda(_));
        window::claim(&allowance, if on_gpu { pages * plan.page_tokens } else { plan.window })?;
        let mut tokenizer = Tokenizer::read(&source, &options)?;
        definition.vision.iter().try_for_each(|vision| tokenizer.text.see_with(vision.processor.clone()))?;
        draft.iter().try_for_each(|draft| draft.check_tokens(&definition, &tokenizer.text))?;
        let tokens = Arc::new(Tokens { tokenizer, logits: graph.outputs() });
        drop(source);
        let (layout, states) = (exec::state_layout(&definition, &options), plan.states);
        let executor = exec::load(
            &definition,
            draft.as_ref().map(|draft| &draft.definition),
            pool,
            &options,
            Capacity { pages: [pages, states * layout.ring_pages], states },
        )?;
        let vision = match &definition.vision {
            Some(vision) => Some(Vision::new(exec::load_encoder(vision, pool, &options)?, vision.processor.clone())),
            None => None,
        };
        let parts = ModelParts {
            executor,
            kv: KvCache::new(allowance.clone(), plan.parallel, layout, states),
            vocabulary: tokens.clone(),
            prefill_cost: PrefillCost::of(graph, options.cache_type),
            vision,
            drafter,
        };
        let admission = AdmissionControl::new(&options);
        let scheduler = Scheduler::new(parts, admission.clone(), &options);
        let loaded = Loaded {
            engine: engine.attach(scheduler),
            transfers: (0..plan.parallel).map(|_| Mutex::new(())).collect(),
            window: plan.window.into(),
            reloads: 0.into(),
            cannot_shift: Once::new(),
            compiler: Default::default(),
            admission,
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
