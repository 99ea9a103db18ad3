//! Loading a model in two parts: [`ModelSpec::read`] reads its headers, and [`ModelSpec::load`] allocates it. Between
//! the two, a catalog can unload other models to make room.

use std::sync::{Arc, Mutex, Once};

use rayon::ThreadPool;
use tallow_models::Definition;
use tallow_models::source::{Location, Source, locate};

use super::draft::DraftModel;
use super::loras::{Loras, Origin};
use super::{Info, Inner, Model, ModelVocabulary, disk_cache, speculation, window};
use crate::engine::Engine;
use crate::exec::{Capacity, PackedCopy, Placement, Split};
use crate::files::Bytes;
use crate::kv::KvCache;
use crate::memory::host;
use crate::memory::{Allowance, Room};
use crate::options::CANDLE_MATMUL;
use crate::scheduler::{AdmissionControl, ModelParts, PrefillCost, Scheduler, Vision};
use crate::{CacheType, Device, Error, Options, Plan, Quant, Result, Tokenizer, exec};

/// The fewest slots that an encoder gets. Its inputs are short and keep no KV cache, so it takes many to fill a step.
const ENCODER_SLOTS: usize = 16;

/// Finds or downloads a model's files.
pub(crate) fn find(model: &str, options: &Options) -> Result<Location> {
    Ok(locate(model, options.offline, &options.overrides, &|download| options.progress.report(download))?)
}

impl Plan {
    /// The plan that [`Model::load`] would follow now, or the error with which it would refuse. It reads only the
    /// model's header. With [`Options::gpu_memory`] it plans for a GPU that has that much free, and looks for none.
    pub fn of(model: &str, options: &Options) -> Result<Plan> {
        options.validate()?;
        let mut spec = ModelSpec::read(&find(model, options)?, options.clone())?;
        let room = match options.gpu_memory {
            Some(free) if options.is_for_gpu() => host::room_with(free, options),
            _ => host::room(options)?,
        };
        spec.shrink_to(room);
        let plan = spec.plan_within(room)?;
        spec.log(&plan);
        Ok(plan)
    }
}

/// A model whose headers have been read and checked, with the options adjusted to it. No weights are in memory yet.
pub(crate) struct ModelSpec {
    source: Source,
    pub definition: Definition,
    draft: Option<DraftModel>,
    pub options: Options,
    /// The quantization that the user chose.
    quant: Option<Quant>,
}

impl ModelSpec {
    pub fn read(location: &Location, mut options: Options) -> Result<ModelSpec> {
        let source = Source::open_with(&location.path, &options.overrides)?;
        let quant = options.quant.or(location.quant);
        let loras = Vec::from_iter(options.loras.iter().map(|lora| (lora.path.as_path(), lora.scale)));
        let mut definition = Definition::adapted(&source, quant, &loras)?;
        // A projector that the user named must work. One that was only found with the model may be left out.
        if let Some(given) = &options.projector {
            definition.add_projector(given)?;
        } else if let Some(found) = &location.projector
            && let Err(cause) = definition.add_found_projector(&source, found)
        {
            tracing::warn!("the model will take only text: {cause}");
        }
        if options.text_only && options.projector.is_none() {
            definition.leave_out_vision();
        }
        if let Some(vision) = &mut definition.vision {
            vision.processor.limit_tokens(options.image_min_tokens, options.image_max_tokens);
        }
        options.sampling.validate(definition.text.graph.vocabulary()).map_err(Error::Invalid)?;
        options.window = options.window.or(options.default_window.map(|window| window.min(definition.trained_window)));
        // Embedding models, and models with a table of learned positions, cannot go past their trained context length.
        if definition.embedding.is_some() || definition.text.graph.learns_positions() {
            options.window = options.window.map(|window| window.min(definition.trained_window));
        }
        if definition.embedding.is_some_and(|embedding| embedding.bidirectional) {
            options.parallel = options.parallel.max(ENCODER_SLOTS);
        }
        options.cache_type = exec::usable_cache_type(&definition, &options);
        let draft = speculation::add_head_or_read_model(&mut definition, &source, quant, &options)?;
        Ok(ModelSpec { source, definition, draft, options, quant })
    }

    pub fn draft(&self) -> Option<&Definition> {
        self.draft.as_ref().map(|draft| &draft.definition)
    }

    /// Logs how its weights would be converted, where they would run, and whether the context length is the trained one.
    pub fn log(&self, plan: &Plan) {
        self.definition.log_conversion(self.quant.is_some());
        plan.log_placement();
        plan.log_window(&self.definition, &self.options);
    }

    fn plan_within(&self, room: Room) -> Result<Plan> {
        Plan::within(room, &self.definition, self.draft(), &self.options)
    }

    /// Leaves out the parts that the user did not ask for, where they do not fit. The vision encoder comes first, and an
    /// MTP head gets only the room that is left.
    fn shrink_to(&mut self, room: Room) {
        let head = self.definition.take_head();
        if self.options.mmap.is_none() {
            self.map_weights_if_too_large(room);
        }
        if self.definition.vision.is_some() && self.options.projector.is_none() {
            self.weigh_encoder(room);
        }
        let Some(head) = head else { return };
        let Ok(without_head) = self.plan_within(room) else { return };
        self.definition.put_back_head(head);
        if let Some(reason) = speculation::reason_against_head(&self.plan_within(room), &without_head, &self.options) {
            self.leave_out_head(&reason);
        }
    }

    /// Turns mapping on if the model does not fit without it, even with no encoder and the shortest window.
    fn map_weights_if_too_large(&mut self, room: Room) {
        let vision = self.definition.vision.take();
        let plan_with = |mmap| {
            let options = Options { mmap: Some(mmap), window: None, ..self.options.clone() };
            Plan::within(room, &self.definition, self.draft(), &options)
        };
        if let Err(Error::OutOfMemory(_)) = plan_with(false)
            && let Ok(plan) = plan_with(true)
        {
            let size = Bytes(plan.mapped_bytes);
            tracing::info!("the weights are mapped, as with --mmap, since their {size} do not fit in memory");
            self.options.mmap = Some(true);
        }
        self.definition.vision = vision;
    }

    fn leave_out_head(&mut self, reason: &str) {
        if self.definition.take_head().is_some() {
            tracing::info!("the model runs without its MTP head, since {reason}");
        }
    }

    /// Leaves out the vision encoder if the model fits only without it. At any smaller cost it stays, since a folder's
    /// encoder cannot be asked for.
    fn weigh_encoder(&mut self, room: Room) {
        let with_encoder = self.plan_within(room);
        let vision = self.definition.vision.take();
        let without = self.plan_within(room);
        self.definition.vision = vision;
        let Ok(without) = without else { return };
        let cause = match with_encoder {
            Err(Error::OutOfMemory(cause)) => cause,
            Ok(plan) if plan.gpu_layers == 0 && without.gpu_layers > 0 => {
                "it would leave no room on the GPU. A lower --image-max-tokens makes it smaller.".into()
            }
            Ok(plan) if plan.placement != without.placement || plan.window < without.window => {
                tracing::info!("the vision encoder takes memory from the model, which --no-mmproj would give back");
                return;
            }
            _ => return,
        };
        tracing::warn!("the model will take only text, since its vision encoder does not fit: {cause}");
        self.definition.leave_out_vision();
    }

    /// What the engine's budget has left. Free memory is measured again too, since other processes may have taken some
    /// since the engine started.
    fn room(&self, engine: &Engine) -> Result<Room> {
        let room = *engine.budget.room();
        let now = host::room(&self.options)?;
        Ok(Room { memory: room.memory.min(now.memory), host: now.host, ..room })
    }

    fn plan(&self, engine: &Engine) -> Result<Plan> {
        self.plan_within(self.room(engine)?)
    }

    /// Whether it fits beside the engine's other models with a window of `min_window` tokens, or with the window that
    /// it would have alone if that is shorter, and with as much on a GPU as it would have alone. An error means that it
    /// would not fit even alone.
    pub fn fits(&mut self, engine: &Engine, min_window: usize) -> Result<bool> {
        self.shrink_to(engine.total_room);
        let alone = self.plan_within(engine.total_room)?;
        let needed_window = alone.window.min(min_window);
        Ok(self.plan(engine).is_ok_and(|plan| plan.window >= needed_window && plan.placement == alone.placement))
    }

    /// The plan, after a check of the GPU kernels that it would use. If one is faulty, the options change to avoid them:
    /// to the plain path if the whole model fits there, and else to the CPU.
    fn checked_plan(&mut self, engine: &Engine, pool: &ThreadPool) -> Result<Plan> {
        let plan = self.plan(engine)?;
        let Placement::Gpu(split) = plan.placement else { return Ok(plan) };
        let mut graphs = vec![(self.definition.running_graph(), self.options.cache_type)];
        graphs.extend(self.definition.vision.as_ref().map(|vision| (&vision.encoder.graph, CacheType::F16)));
        graphs.extend(self.draft().map(|draft| (&draft.text.graph, self.options.cache_type)));
        let Some(fault) = exec::check_kernels(&graphs, &self.options, pool)? else { return Ok(plan) };

        let asked = self.options.clone();
        self.options.kernels.push(CANDLE_MATMUL.to_owned());
        self.options.cache_type = exec::usable_cache_type(&self.definition, &self.options);
        self.leave_out_head("the GPU's kernels are faulty");
        if split == Split::NONE
            && let Ok(plain) = self.plan(engine)
        {
            tracing::warn!("{fault} The plain path runs instead, so an answer may depend on what else is in its batch");
            return Ok(plain);
        }
        tracing::warn!(
            "{fault} The model runs on the CPU instead, since the plain path takes only one that fits whole"
        );
        self.options = Options { gpu_layers: Some(0), ..asked };
        self.plan(engine)
    }

    /// The packed copy that `plan` counts on. If the disk cannot take that, the plan changes to one with resident weights.
    fn packed_copy(&mut self, plan: &mut Plan, engine: &Engine, pool: &ThreadPool) -> Result<Option<PackedCopy>> {
        if plan.mapped_bytes == 0 {
            return Ok(None);
        }
        let ModelSpec { definition, source, options, .. } = &*self;
        let cause = match exec::map_weights(definition, source.path(), plan.placement, plan.holds_mapped, pool, options)
        {
            Err(Error::Io(cause)) => cause,
            other => return other,
        };
        self.options.mmap = Some(false);
        self.shrink_to(self.room(engine)?);
        *plan = self.plan(engine).map_err(|lack| Error::OutOfMemory(format!("{cause}. And without it, {lack}")))?;
        tracing::warn!("the weights are loaded into memory, and not mapped: {cause}");
        Ok(None)
    }

    pub fn load(self, engine: Arc<Engine>) -> Result<Model> {
        host::with_thread_pool(&self.options.clone(), |pool| self.load_on(engine, pool))
    }

    fn load_on(mut self, engine: Arc<Engine>, pool: &ThreadPool) -> Result<Model> {
        self.shrink_to(self.room(&engine)?);
        let mut plan = self.checked_plan(&engine, pool)?;
        let packed_copy = self.packed_copy(&mut plan, &engine, pool)?;
        self.log(&plan);
        let drafter = speculation::drafter(&self.definition, self.draft(), &plan, &self.options);
        let ModelSpec { source, mut definition, draft, options, quant } = self;
        // A packed copy is quantized already.
        if let Some(folder) = options.quantized_copies.as_ref().filter(|_| packed_copy.is_none()) {
            definition.keep_copy(&source, folder, pool);
        }
        let pages = (plan.kv_bytes / plan.page_bytes) as usize;
        let allowance = reserve_memory(&engine, &plan, pages)?;

        let mut tokenizer = Tokenizer::read(&source, &options)?;
        if let Some(vision) = &definition.vision
            && let Err(cause) = tokenizer.text.see_with(vision.processor.clone())
        {
            if options.projector.is_some() {
                return Err(cause.into());
            }
            tracing::warn!("the model will take only text: {cause}");
            definition.leave_out_vision();
        }
        let graph = &definition.text.graph;
        let info = Info::new(&definition, &options);
        if let Some(draft) = &draft {
            draft.check_vocabulary(&definition, &tokenizer.text)?;
        }
        let vocabulary = Arc::new(ModelVocabulary { tokenizer, output_width: graph.outputs() });
        let origin = Origin { path: std::path::absolute(source.path()).unwrap_or(source.path().to_owned()), quant };
        drop(source);

        let layout = exec::state_layout(&definition, &options);
        let ring_pages = plan.states * layout.ring_pages;
        let capacity =
            Capacity { pages: [pages, ring_pages], states: plan.states, streams: plan.parallel, window: plan.window };
        let draft_definition = draft.as_ref().map(|draft| &draft.definition);
        let executor =
            exec::load(&definition, packed_copy, draft_definition, plan.placement, pool, &options, capacity)?;
        let vision = match &definition.vision {
            Some(vision) => {
                Some(Vision::new(exec::load_encoder(vision, plan.placement, pool, &options)?, vision.processor.clone()))
            }
            None => None,
        };

        let definition = Arc::new(definition);
        let parts = ModelParts {
            executor,
            kv: KvCache::new(allowance.clone(), plan.parallel, layout, plan.states),
            vocabulary: vocabulary.clone(),
            prefill_cost: PrefillCost::of(definition.running_graph(), options.cache_type),
            vision,
            drafter,
            disk: disk_cache::start(&definition, draft_definition, &options, &plan),
        };
        let admission = AdmissionControl::new(&options);
        let scheduler = Scheduler::new(parts, admission.clone(), &options);
        let inner = Inner {
            engine: engine.attach(scheduler),
            transfer_locks: (0..plan.parallel).map(|_| Mutex::new(())).collect(),
            window: plan.window.into(),
            loras: Loras::new(&definition, &options, origin),
            reloads: 0.into(),
            cannot_shift_warning: Once::new(),
            own_template_notice: Once::new(),
            grammar_compiler: Default::default(),
            admission,
            allowance,
            vocabulary,
            definition,
            info,
            plan,
            options,
        };
        Ok(Model { inner: Arc::new(inner), lease: None })
    }
}

/// Takes a model's share of the engine's budget: all but its KV pages, and the first of its pool's `pages`.
fn reserve_memory(engine: &Engine, plan: &Plan, pages: usize) -> Result<Arc<Allowance>> {
    // The plan has a slab of the arena for every slot, even if the pool has no room for so many streams. Those slabs
    // are never all in use, so they must not take the memory that the pool needs.
    let room_beside_pool = engine.budget.room().memory.saturating_sub(plan.kv_bytes);
    let on_gpu = matches!(plan.device, Device::Cuda(_));
    // Mapped weights count too, so that other models do not push them out of memory.
    let mapped_bytes = if on_gpu { 0 } else { plan.mapped_bytes };
    let fixed_bytes = (plan.total_bytes - plan.kv_bytes + mapped_bytes).min(room_beside_pool);
    let allowance = Allowance::new(engine.budget.clone(), fixed_bytes, plan.page_bytes, pages);
    // A GPU allocates its whole pool at once. Elsewhere the pool grows on demand, so one window is enough for now.
    let tokens = if on_gpu { pages * plan.page_tokens } else { plan.window };
    window::claim_pages(&allowance, tokens)?;
    Ok(allowance)
}
