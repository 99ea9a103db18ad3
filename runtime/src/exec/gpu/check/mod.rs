//! Checking a GPU's kernels against the CPU's, before a model is trusted to them.
//!
//! A *problem* is a tiny graph with random weights. Both executors run it through a few steps, which between them
//! reach the kernels of prefill and of decode and replay a graph, and their outputs must agree.

mod builder;
mod problems;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use builder::{Problem, Step};
use rayon::ThreadPool;
use steps::{Outputs, Sizes};
use tallow_models::graph::{Graph, Weight};

use super::connection::Connection;
use super::{GpuExecutor, Split, SplitProgram};
use crate::exec::WeightSource;
use crate::exec::cpu::CpuExecutor;
use crate::options::CANDLE_MATMUL;
use crate::{CacheType, Error, Options, Result};

/// How far an output may be from the CPU's, as a share of the root of its row's mean square. Where the two round an
/// activation to different bytes they differ by a few thousandths, and a faulty kernel is off by about 1.
const TOLERANCE: f32 = 0.03;

/// The same with an 8-bit cache, where the CPU also rounds queries and attention weights to bytes, and the GPU does not.
const TOLERANCE_IN_8_BITS: f32 = 0.15;

/// The problems that each device has passed in this process.
static PASSED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Checks the kernels that these graphs need with their types of cache, and returns a sentence about the first that is faulty.
pub(crate) fn check_kernels(
    graphs: &[(&Graph, CacheType)],
    options: &Options,
    threads: &ThreadPool,
) -> Result<Option<String>> {
    let mut problems = Vec::new();
    for &(graph, cache_type) in graphs {
        graph.cache.pools.iter().flatten().try_for_each(super::check_heads)?;
        problems.extend(problems::for_graph(graph, cache_type));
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
        let tolerance = if problem.cache_type == CacheType::F16 { TOLERANCE } else { TOLERANCE_IN_8_BITS };
        for (row, (got, expected)) in got.rows.chunks(width).zip(expected.rows.chunks(width)).enumerate() {
            let size = (expected.iter().map(|value| value * value).sum::<f32>() / width as f32).sqrt();
            let is_close = |&column: &usize| (got[column] - expected[column]).abs() <= tolerance * size;
            if let Some(column) = (0..width).find(|column| !is_close(column)) {
                return Ok(Some(format!("output {column} of row {row} is {}, not {}", got[column], expected[column])));
            }
        }
        Ok(got.wrong_candidates(width).map(|row| format!("row {row} has the wrong candidates")))
    }

    fn run_on_cpu(&self, problem: &Problem) -> Result<Outputs> {
        let read = |weight: &Weight, rows, out: &mut Vec<u8>| problem.read(weight, rows, out);
        let sizes = Sizes::of(&problem.steps);
        let options = &Options { cache_type: problem.cache_type, ..Options::default() };
        let executor = CpuExecutor::load(
            &problem.graph,
            WeightSource::unmapped(&read),
            self.threads,
            options,
            sizes.rows,
            sizes.capacity.states,
        )?;
        sizes.run(executor, &problem.graph, &problem.steps)
    }

    fn run_on_gpu(&self, problem: &Problem, steps: &[Step]) -> Result<Outputs> {
        let read = |weight: &Weight, rows, out: &mut Vec<u8>| problem.read(weight, rows, out);
        let sizes = Sizes::of(steps);
        let options = &Options { cache_type: problem.cache_type, ..Options::default() };
        let program = SplitProgram::new(&problem.graph, Split::NONE, options, sizes.rows);
        let executor = GpuExecutor::load(
            self.connection.clone(),
            program,
            WeightSource::unmapped(&read),
            self.threads,
            options,
            sizes.capacity,
        )?;
        sizes.run(executor, &problem.graph, steps)
    }
}
