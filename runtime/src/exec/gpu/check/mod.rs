//! Checking a GPU's kernels against the CPU's, before a model is trusted to them.
//!
//! A *problem* is a tiny graph with random weights. Both executors run it through a few steps, which between them
//! reach the kernels of prefill and of decode and replay a graph, and their outputs must agree.

mod builder;
mod problems;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use builder::{Problem, Step};
use rayon::ThreadPool;
use tallow_kernels::cpu::Team;
use tallow_kernels::ops::Candidates;
use tallow_models::graph::{Graph, Weight};

use super::connection::Connection;
use super::{GpuExecutor, Split, SplitProgram};
use crate::exec::cpu::CpuExecutor;
use crate::exec::program::MaxRows;
use crate::exec::{Batch, Capacity, Executor, LogitsSink, Need, PageId, Pool, Sequence, pages_for};
use crate::options::CANDLE_MATMUL;
use crate::{Error, Options, Result};

/// How far an output may be from the CPU's, as a share of the root of its row's mean square. Where the two round an
/// activation to different bytes they differ by a few thousandths, and a faulty kernel is off by about 1.
const TOLERANCE: f32 = 0.03;

/// The rows that go through a problem's tail at once.
const TAIL_ROWS: usize = 16;

/// The problems that each device has passed in this process.
static PASSED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Checks the kernels that these graphs need, and returns a sentence about the first that is faulty.
pub(crate) fn check_kernels(graphs: &[&Graph], options: &Options, threads: &ThreadPool) -> Result<Option<String>> {
    let mut problems = Vec::new();
    for graph in graphs {
        graph.cache.pools.iter().flatten().try_for_each(super::check_heads)?;
        problems.extend(problems::for_graph(graph));
    }
    let checker = Checker::open(options, threads)?;
    for problem in problems {
        let key = format!("{} {:?} {:?} {}", options.device, options.cuda_emulator, options.kernels, problem.name);
        let passed = || PASSED.lock().unwrap_or_else(PoisonError::into_inner);
        if passed().contains(&key) {
            continue;
        }
        if let Some(fault) = checker.fault_in(&problem)? {
            return Ok(Some(fault));
        }
        passed().insert(key);
    }
    Ok(None)
}

/// Checks every kernel in every format, and returns a sentence about each fault.
pub(crate) fn check_all_kernels(options: &Options, threads: &ThreadPool) -> Result<Vec<String>> {
    let checker = Checker::open(options, threads)?;
    let without_graphs = checker.connection.graphs.as_ref().err();
    let mut faults = Vec::from_iter(without_graphs.map(|cause| format!("a CUDA graph cannot be captured: {cause}.")));
    for problem in problems::all() {
        faults.extend(checker.fault_in(&problem)?);
    }
    Ok(faults)
}

struct Checker<'a> {
    connection: Connection,
    threads: &'a ThreadPool,
}

impl Checker<'_> {
    fn open<'a>(options: &Options, threads: &'a ThreadPool) -> Result<Checker<'a>> {
        let mut connection = Connection::open(&Options { gpu_counters: Default::default(), ..options.clone() })?;
        // A problem is too small to get a wide kernel otherwise.
        connection.tiling = connection.tiling.always_wide();
        Ok(Checker { connection, threads })
    }

    /// An error means that the GPU is of no use to this process any more.
    fn fault_in(&self, problem: &Problem) -> Result<Option<String>> {
        let name = &problem.name;
        match self.compare(problem) {
            Ok(None) => Ok(None),
            Ok(Some(difference)) => Ok(Some(format!("the GPU's {name} differs from the CPU's: {difference}."))),
            Err(Error::DeviceLost(cause)) => Err(Error::DeviceLost(format!(
                "{cause} It was checking its {name}, which --kernel {CANDLE_MATMUL} avoids."
            ))),
            Err(error @ Error::OutOfMemory(_)) => Err(error),
            Err(error) => Ok(Some(format!("the GPU's {name} cannot run: {error}."))),
        }
    }

    /// Says how the two executors differ, if they do.
    fn compare(&self, problem: &Problem) -> Result<Option<String>> {
        let expected = self.run_on_cpu(problem)?;
        let got = self.run_on_gpu(problem, &problem.steps)?;
        let width = problem.graph.outputs();
        for (row, (got, expected)) in got.rows.chunks(width).zip(expected.rows.chunks(width)).enumerate() {
            let size = (expected.iter().map(|value| value * value).sum::<f32>() / width as f32).sqrt();
            let is_close = |&column: &usize| (got[column] - expected[column]).abs() <= TOLERANCE * size;
            if let Some(column) = (0..width).find(|column| !is_close(column)) {
                return Ok(Some(format!("output {column} of row {row} is {}, not {}", got[column], expected[column])));
            }
        }
        Ok(got.wrong_candidates(width).map(|row| format!("row {row} has the wrong candidates")))
    }

    fn run_on_cpu(&self, problem: &Problem) -> Result<Outputs> {
        let read = |weight: &Weight, rows, out: &mut Vec<u8>| problem.read(weight, rows, out);
        let sizes = Sizes::of(&problem.steps);
        let options = &Options::default();
        let executor =
            CpuExecutor::load(&problem.graph, &read, self.threads, options, sizes.rows, sizes.capacity.states)?;
        sizes.run(executor, &problem.steps)
    }

    fn run_on_gpu(&self, problem: &Problem, steps: &[Step]) -> Result<Outputs> {
        let read = |weight: &Weight, rows, out: &mut Vec<u8>| problem.read(weight, rows, out);
        let sizes = Sizes::of(steps);
        let options = &Options::default();
        let program = SplitProgram::new(&problem.graph, Split::NONE, options, sizes.rows);
        sizes.run(
            GpuExecutor::load(self.connection.clone(), program, &read, self.threads, options, sizes.capacity)?,
            steps,
        )
    }
}

/// The room that some steps need.
struct Sizes {
    rows: MaxRows,
    capacity: Capacity,
}

impl Sizes {
    fn of(steps: &[Step]) -> Sizes {
        let streams = steps.iter().map(|step| step.lens.len()).max().unwrap_or(0);
        let stream_len = |stream: usize| steps.iter().filter_map(|step| step.lens.get(stream)).sum::<usize>();
        let window = (0..streams).map(stream_len).max().unwrap_or(0);
        let body = steps.iter().map(|step| step.lens.iter().sum()).max().unwrap_or(0);
        let capacity = Capacity { pages: [streams * pages_for(window); 2], states: streams, streams, window };
        Sizes { rows: MaxRows { body, tail: TAIL_ROWS }, capacity }
    }

    fn run(&self, mut executor: impl Executor, steps: &[Step]) -> Result<Outputs> {
        let Capacity { pages: [pages, _], streams, window, .. } = self.capacity;
        // The streams' pages are interleaved, and run backwards.
        let table = |stream: usize| Vec::from_iter((0..pages as PageId).rev().skip(stream).step_by(streams));
        let tables = Vec::from_iter((0..streams).map(table));
        Pool::ALL.into_iter().try_for_each(|pool| executor.grow(pool, pages))?;
        (0..streams).try_for_each(|slot| executor.prepare_slot(slot, window))?;

        let team = Team::new(1);
        let mut outputs = Outputs::default();
        let mut positions = vec![0; streams];
        for step in steps {
            let mut tokens = Vec::new();
            let mut sequences = Vec::new();
            let mut wanted = Vec::new();
            for (stream, &len) in step.lens.iter().enumerate().filter(|&(_, &len)| len > 0) {
                let sequence = Sequence::new(stream, positions[stream], len, [&tables[stream]; 2], stream);
                tokens.extend(sequence.positions().map(|position| builder::token(stream, position)));
                wanted.extend(tokens.len() - len.min(step.wanted)..tokens.len());
                sequences.push(Sequence { bidirectional: step.bidirectional, ..sequence });
                positions[stream] += len;
            }
            outputs.step_start = outputs.candidates.len();
            executor.step(
                &team,
                &Batch { tokens: &tokens, sequences: &sequences, wanted: &wanted, images: &[] },
                &mut outputs,
            )?;
        }
        Ok(outputs)
    }
}

/// A sink that takes each row's candidates, if the executor has any, and then the row too.
#[derive(Default)]
struct Outputs {
    rows: Vec<f32>,
    candidates: Vec<Candidates>,
    /// How many rows earlier steps gave.
    step_start: usize,
}

impl LogitsSink for Outputs {
    fn take_rows(&mut self, _: usize, rows: &mut [f32]) {
        self.rows.extend(&*rows);
    }

    fn need(&self, row: usize) -> Need {
        if self.step_start + row < self.candidates.len() { Need::Row } else { Need::Candidates { with_mass: true } }
    }

    fn take_candidates(&mut self, _: usize, candidates: &[Candidates]) {
        self.candidates.extend(candidates);
    }
}

impl Outputs {
    /// The first row whose candidates are not what they claim to be.
    fn wrong_candidates(&self, width: usize) -> Option<usize> {
        self.rows.chunks(width).zip(&self.candidates).position(|(row, candidates)| {
            let reaching = (0..).zip(row.iter().copied()).filter(|&(_, logit)| logit >= candidates.floor);
            let Some(listed) = candidates.listed() else { return reaching.count() <= Candidates::CAPACITY };
            let mut listed = Vec::from_iter(listed);
            listed.sort_by_key(|&(token, _)| token);
            let greatest = row.iter().copied().fold(f32::MIN, f32::max);
            let mass: f64 = row.iter().map(|&logit| f64::from(logit - greatest).exp()).sum();
            let has_its_mass = (candidates.mass / mass - 1.0).abs() < 1e-5;
            !(has_its_mass && listed.len() >= Candidates::FEWEST.min(width) && listed.into_iter().eq(reaching))
        })
    }
}
