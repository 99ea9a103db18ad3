//! The GPU's side of a model: it holds that side's weights and cache, and runs its stages in the arena.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

use candle_core::Result;
use rayon::ThreadPool;
use tallow_kernels::cuda::{Gpu, Graph, Launch, Span};
use tallow_kernels::ops::Candidates;
use tallow_models::graph::ValueId;

use super::connection::Connection;
use super::forms::{Form, Forms};
use super::memory::Memory;
use super::scratch::Scratch;
use super::step::{Describer, SelectedRun, StepLayout};
use super::weights::Weights;
use crate::Options;
use crate::exec::program::Program;
use crate::exec::report::{Reporter, StageRun};
use crate::exec::{Batch, Capacity, GraphChange, Pool, ReadRows};

/// The most kernels in all of a model's graphs together. Past that, the graphs are dropped and captured anew.
const MAX_GRAPH_KERNELS: usize = 16 << 10;

/// What a graph was captured for.
#[derive(PartialEq, Eq, Hash)]
struct GraphKey {
    stages: Range<usize>,
    layout: StepLayout,
}

pub(super) struct Runner {
    pub connection: Connection,
    pub program: Program,
    pub forms: Forms,
    pub weights: Weights,
    pub memory: Memory,
    pub scratch: Scratch<Span>,
    /// That of the description which is on the device.
    pub layout: StepLayout,
    capacity: Capacity,
    describer: Describer,
    graphs: HashMap<GraphKey, Graph>,
    graph_kernels: usize,
    reporter: Option<Reporter>,
}

impl Runner {
    pub fn load(
        connection: Connection,
        forms: Forms,
        program: Program,
        read: &ReadRows,
        threads: &ThreadPool,
        options: &Options,
        capacity: Capacity,
    ) -> crate::Result<Runner> {
        let gpu = &*connection.gpu;
        let explain = |cause| connection.explain(cause);
        let sizes = Scratch::sizes(&program, capacity.streams, capacity.window);
        let scratch = sizes.allocate(gpu).map_err(explain)?;
        let memory = Memory::new(gpu, &program.graph.cache, options.cache_type, capacity).map_err(explain)?;
        let weights = Weights::load(&program.graph, gpu, read, threads)?;
        // Another thread will run the steps.
        gpu.synchronize().map_err(explain)?;
        Ok(Runner {
            reporter: Reporter::new(&program, options, |id| weights.places[id.0].bytes.len()),
            describer: Describer::new(&program, sizes.partials),
            layout: StepLayout::default(),
            graphs: HashMap::new(),
            graph_kernels: 0,
            capacity,
            connection,
            program,
            forms,
            weights,
            memory,
            scratch,
        })
    }

    /// Runs `program` from now on. After an error, it is as it was.
    pub fn change_program(&mut self, program: Program, forms: Forms, change: GraphChange) -> crate::Result<()> {
        let explain = |cause| self.connection.explain(cause);
        let change = GraphChange { graph: &program.graph, ..change };
        let weights = self.weights.changed(&self.program.graph, change, self.gpu())?;
        let sizes = Scratch::sizes(&program, self.capacity.streams, self.capacity.window);
        let scratch = sizes.allocate(self.gpu()).map_err(explain)?;
        self.gpu().synchronize().map_err(explain)?;

        self.drop_graphs();
        self.reporter = Reporter::new(&program, change.options, |id| weights.places[id.0].bytes.len());
        self.describer = Describer::new(&program, sizes.partials);
        self.program = program;
        self.forms = forms;
        self.weights = weights;
        self.scratch = scratch;
        Ok(())
    }

    pub fn gpu(&self) -> &Gpu {
        &self.connection.gpu
    }

    /// A graph holds addresses, so this must come before any allocation is replaced.
    fn drop_graphs(&mut self) {
        self.graphs.clear();
        self.graph_kernels = 0;
    }

    pub fn grow(&mut self, pool: Pool, pages: usize) -> Result<()> {
        if self.memory.pools[pool as usize].as_ref().is_none_or(|own| own.has(pages)) {
            return Ok(());
        }
        self.drop_graphs();
        self.memory.pools[pool as usize].iter_mut().try_for_each(|own| own.grow(&self.connection.gpu, pages))
    }

    /// Uploads all that the stages need to know of a batch, and of one run of its tail or of the head.
    pub fn describe(&mut self, batch: &Batch, run: SelectedRun) -> Result<()> {
        self.layout = self.describer.describe(&self.program, batch, run);
        let len = self.describer.description.bytes().len();
        // Only a window that has grown past the plan's makes the page tables this long.
        if len > self.scratch.description.size() {
            self.drop_graphs();
            self.scratch.description = self.gpu().allocate(2 * len)?;
        }
        self.gpu().upload(self.describer.description.bytes(), &self.scratch.description)
    }

    /// Queues some stages of the batch that was last described. They have this many rows, without padding.
    pub fn run(&mut self, stages: Range<usize>, batch: &Batch, rows: usize) -> Result<()> {
        if let Some(reporter) = &self.reporter {
            return stages.into_iter().try_for_each(|index| self.run_observed(reporter, index, batch, rows));
        }
        let key = GraphKey { stages, layout: self.layout };
        if let Some(graph) = self.graphs.get(&key) {
            return self.gpu().replay(graph);
        }
        let launches = self.launches(key.stages.clone());
        if self.layout.recurs() && self.connection.graphs.is_ok() && !launches.is_empty() {
            match self.gpu().capture(&launches) {
                Ok(graph) => return self.keep_and_replay(key, graph, launches.len()),
                Err(cause) => {
                    self.connection.graphs = Err(cause.to_string());
                    self.connection.warn_without_graphs();
                }
            }
        }
        launches.iter().try_for_each(|launch| self.gpu().launch(launch))
    }

    fn launches(&self, stages: Range<usize>) -> Vec<Launch> {
        let mut launches = Vec::new();
        for index in stages {
            self.append_launches(index, &mut launches);
        }
        launches
    }

    fn keep_and_replay(&mut self, key: GraphKey, graph: Graph, kernels: usize) -> Result<()> {
        if self.graph_kernels + kernels > MAX_GRAPH_KERNELS {
            self.drop_graphs();
        }
        self.graph_kernels += kernels;
        self.connection.gpu.replay(self.graphs.entry(key).or_insert(graph))
    }

    /// Runs one stage, waits for it, and reports it.
    fn run_observed(&self, reporter: &Reporter, index: usize, batch: &Batch, rows: usize) -> Result<()> {
        let last = self.program.stages[index].last();
        if let Form::Folded(_) = self.forms.of(last) {
            return Ok(());
        }
        let launches = self.launches(index..index + 1);
        let start = Instant::now();
        launches.iter().try_for_each(|launch| self.gpu().launch(launch))?;
        self.gpu().synchronize()?;
        let time = start..Instant::now();
        let mut output = Vec::new();
        if reporter.observer.tensors {
            output.resize(rows * self.program.width(last), 0.0);
            self.download(last, 0, &mut output)?;
        }
        // A GPU's threads cannot be watched, so the whole stage counts as the first one's.
        let threads = Vec::from_iter(reporter.observer.threads.then(|| (0, time.clone())));
        let only_wanted = index >= self.program.tail_start;
        let run = StageRun { index, rows, only_wanted, time, threads: &threads, output: &output };
        reporter.report(&self.program, batch, run);
        Ok(())
    }

    /// Where `len` floats of a value are, from the start of a row on.
    fn floats(&self, value: ValueId, first_row: usize, len: usize) -> Span {
        let start = first_row * self.program.width(value);
        self.value(value).floats.words(start..start + len)
    }

    pub fn upload(&self, value: ValueId, first_row: usize, rows: &[f32]) -> Result<()> {
        self.gpu().upload(bytemuck::cast_slice(rows), &self.floats(value, first_row, rows.len()))
    }

    pub fn download(&self, value: ValueId, first_row: usize, rows: &mut [f32]) -> Result<()> {
        self.gpu().download(&self.floats(value, first_row, rows.len()), bytemuck::cast_slice_mut(rows))
    }

    pub fn download_candidates(&self, candidates: &mut [Candidates]) -> Result<()> {
        self.gpu().download(&self.scratch.candidates, bytemuck::cast_slice_mut(candidates))
    }
}
