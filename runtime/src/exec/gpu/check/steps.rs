//! Running a problem's steps on either executor, and collecting its outputs.

use tallow_kernels::cpu::Team;
use tallow_kernels::grid::Grid;
use tallow_kernels::ops::{Candidates, PAGE_TOKENS};
use tallow_models::graph::Graph;

use super::builder::{self, Step};
use crate::Result;
use crate::exec::program::MaxRows;
use crate::exec::{Batch, Capacity, Executor, LogitsSink, Need, PageId, Place, Pool, Sequence, pages_for};

/// The rows that go through a problem's tail at once.
const TAIL_ROWS: usize = 16;

/// Each stream has this image, which moves the positions of the tokens in and after it.
const GRIDS: &[Grid] = &[Grid { start: 1, origin: 1, rows: 3, columns: 5, square: 2 }];

/// The room that some steps need.
pub(super) struct Sizes {
    pub rows: MaxRows,
    pub capacity: Capacity,
}

impl Sizes {
    pub fn of(steps: &[Step]) -> Sizes {
        let streams = steps.iter().map(|step| step.lens.len()).max().unwrap_or(0);
        let stream_len = |stream: usize| steps.iter().filter_map(|step| step.lens.get(stream)).sum::<usize>();
        let window = (0..streams).map(stream_len).max().unwrap_or(0);
        let body = steps.iter().map(|step| step.lens.iter().sum()).max().unwrap_or(0);
        // The last page is spare, for a step that shifts.
        let capacity = Capacity { pages: [streams * pages_for(window) + 1; 2], states: streams, streams, window };
        Sizes { rows: MaxRows { body, tail: TAIL_ROWS }, capacity }
    }

    pub fn run(&self, mut executor: impl Executor, graph: &Graph, steps: &[Step]) -> Result<Outputs> {
        let Capacity { pages: [pages, _], streams, window, .. } = self.capacity;
        let mut spare_page = pages as PageId - 1;
        // The streams' pages are interleaved, and run backwards.
        let table = |stream: usize| Vec::from_iter((0..spare_page).rev().skip(stream).step_by(streams));
        let mut tables = Vec::from_iter((0..streams).map(table));
        let sliding_window = graph.cache.pools.iter().flatten().find_map(|layers| layers.sliding_window);
        Pool::ALL.into_iter().try_for_each(|pool| executor.grow(pool, pages))?;
        (0..streams).try_for_each(|slot| executor.prepare_slot(slot, window))?;

        let team = Team::new(1);
        let mut outputs = Outputs::default();
        let mut positions = vec![0usize; streams];
        for step in steps {
            // A page behind a sliding window has been given up, so its id may be anything.
            for (table, &position) in tables.iter_mut().zip(&positions) {
                let oldest = sliding_window.map_or(0, |keys| (position + 1).saturating_sub(keys));
                table[..oldest / PAGE_TOKENS].fill(pages as PageId);
            }
            if step.shift != 0 {
                let last_page = &mut tables[0][positions[0] / PAGE_TOKENS];
                let [from, to] = [*last_page, spare_page].map(|page| Place { page, offset: 0 });
                for pool in Pool::ALL {
                    executor.copy_tokens(pool, from, to, positions[0] % PAGE_TOKENS, step.shift)?;
                }
                std::mem::swap(last_page, &mut spare_page);
            }
            let mut tokens = Vec::new();
            let mut sequences = Vec::new();
            let mut wanted = Vec::new();
            for (stream, &len) in step.lens.iter().enumerate().filter(|&(_, &len)| len > 0) {
                let sequence = Sequence::new(stream, positions[stream], len, [&tables[stream]; 2], stream);
                tokens.extend(sequence.positions().map(|position| builder::token(stream, position)));
                wanted.extend(tokens.len() - len.min(step.wanted)..tokens.len());
                let bidirectional = [step.bidirectional; 2];
                sequences.push(Sequence { bidirectional, long_rope: stream == 1, grids: GRIDS, ..sequence });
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
pub(super) struct Outputs {
    pub rows: Vec<f32>,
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
    pub fn wrong_candidates(&self, width: usize) -> Option<usize> {
        self.rows.chunks(width).zip(&self.candidates).position(|(row, candidates)| {
            let reaching = (0..).zip(row.iter().copied()).filter(|&(_, logit)| logit >= candidates.floor);
            let Some(listed) = candidates.listed() else { return reaching.count() <= Candidates::CAPACITY };
            let mut listed = Vec::from_iter(listed);
            listed.sort_by_key(|&(token, _)| token);
            let greatest = row.iter().copied().fold(f32::MIN, f32::max);
            let mass: f64 = row.iter().map(|&logit| libm::exp(f64::from(logit - greatest))).sum();
            let has_its_mass = (candidates.mass / mass - 1.0).abs() < 1e-5;
            !(has_its_mass && listed.len() >= Candidates::FEWEST.min(width) && listed.into_iter().eq(reaching))
        })
    }
}
