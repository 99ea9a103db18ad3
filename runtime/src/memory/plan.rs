//! How much memory a model will take, worked out from its header before anything is allocated.

use std::fmt;

use tallow_models::Definition;

use super::Room;
use super::host;
use crate::exec::{self, Footprint, PAGE_TOKENS, StateLayout, pages_for};
use crate::{Error, Options, Result};

/// The memory that a model takes with given options. [`Display`](fmt::Display) gives it in one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// Tokens that each stream can hold.
    pub window: usize,
    /// Streams that run at once.
    pub parallel: usize,
    /// The most tokens in one step.
    pub batch_size: usize,
    /// Where it runs.
    pub device: crate::Device,
    /// Compute threads.
    pub threads: usize,
    /// Nodes in the graph, whatever the number of streams.
    pub nodes: usize,
    /// The weights, as they are held.
    pub weights_bytes: u64,
    /// The activations of one batch.
    pub arena_shared_bytes: u64,
    /// One stream's slab of the arena.
    pub arena_per_stream_bytes: u64,
    /// `arena_shared_bytes + parallel × arena_per_stream_bytes`.
    pub arena_bytes: u64,
    /// Tokens in a KV page.
    pub page_tokens: usize,
    /// One KV page.
    pub page_bytes: u64,
    /// The KV pages of one full window.
    pub kv_bytes_per_stream: u64,
    /// The pool of KV pages, when all are in use.
    pub kv_bytes: u64,
    /// What a stream has in its sliding-window and recurrent layers, however long it is. 0 without such layers.
    pub state_bytes: u64,
    /// How many of those there is room for: one for each running stream, and the rest as checkpoints.
    pub states: usize,
    /// `weights_bytes + arena_bytes + kv_bytes + states × state_bytes`.
    pub total_bytes: u64,
}

impl Plan {
    pub(crate) fn within(
        room: Room,
        definition: &Definition,
        draft: Option<&Definition>,
        options: &Options,
    ) -> Result<Plan> {
        let threads = host::threads(options);
        let kernels = options.chosen_kernels()?;
        let footprint = |window| exec::footprint(definition, draft, kernels, options, threads, window);
        let options = &Options { kv_memory: room.kv, ..options.clone() };
        let planner = Planner {
            name: &definition.name,
            options,
            layout: exec::state_layout(definition, options),
            memory: room.memory,
            footprint: &footprint,
        };
        Ok(planner.plan(planner.window(definition.trained_window)?, definition.text.graph.nodes.len(), threads))
    }

    pub(crate) fn log_window(&self, definition: &Definition, options: &Options) {
        let (trained, window) = (definition.trained_window, self.window);
        if window > trained {
            tracing::warn!(
                "the model was trained on {trained} tokens, so it will answer badly in the rest of {window}"
            );
        } else if window < trained && options.window.is_none() {
            tracing::info!("the window is cut from the trained {trained} tokens to the {window} that memory holds");
        }
    }
}

struct Planner<'a> {
    name: &'a str,
    options: &'a Options,
    layout: StateLayout,
    memory: u64,
    footprint: &'a dyn Fn(usize) -> Footprint,
}

impl Planner<'_> {
    /// What a lone stream needs: everything but its pages, and its pages.
    fn needs(&self, window: usize) -> (u64, u64) {
        let [weights, shared, per_stream, page, state] = self.sizes(window);
        (weights + shared + per_stream + state, page.saturating_mul(pages_for(window) as u64))
    }

    /// The weights, the shared arena, a stream's slab, a page and a state.
    fn sizes(&self, window: usize) -> [u64; 5] {
        let Footprint { weights, shared, per_stream, pages: [page, sliding], state } = (self.footprint)(window);
        // Where every layer slides, pages hold nothing, but they still tell which tokens are cached.
        [weights, shared, per_stream, page.max(1), self.layout.ring_pages * sliding + state].map(|bytes| bytes as u64)
    }

    fn fits(&self, window: usize) -> bool {
        let (fixed, kv) = self.needs(window);
        fixed.saturating_add(kv) <= self.memory && self.options.kv_memory.is_none_or(|cap| kv <= cap)
    }

    fn window(&self, trained: usize) -> Result<usize> {
        let wanted = self.options.window.unwrap_or(trained);
        if self.fits(wanted) {
            return Ok(wanted);
        }
        let (mut fitting, mut too_many) = (0, pages_for(wanted));
        while too_many - fitting > 1 {
            let middle = fitting.midpoint(too_many);
            *(if self.fits(middle * PAGE_TOKENS) { &mut fitting } else { &mut too_many }) = middle;
        }
        if fitting > 0 && self.options.window.is_none() {
            return Ok(fitting * PAGE_TOKENS);
        }
        Err(Error::OutOfMemory(self.refusal(if fitting > 0 { wanted } else { PAGE_TOKENS }, fitting)))
    }

    fn refusal(&self, window: usize, fitting_pages: usize) -> String {
        let (name, (fixed, kv)) = (self.name, self.needs(window));
        let memory = if let crate::Device::Cuda(_) = self.options.device { "the GPU's memory" } else { "memory" };
        let (cause, way_out, pages) = match self.options.kv_memory.filter(|&cap| cap < kv && fixed + cap <= self.memory)
        {
            Some(cap) => (
                format!("{} of KV pages, but the KV memory is capped at {}", Bytes(kv), Bytes(cap)),
                "raise the cap (--kv-memory)",
                fitting_pages,
            ),
            // Free memory drifts, and the window that is named should still fit when it is tried.
            None => (
                format!("{} of {memory}, but {} is available", Bytes(fixed.saturating_add(kv)), Bytes(self.memory)),
                "use a smaller model, quantization or batch size",
                fitting_pages - fitting_pages / 10,
            ),
        };
        let fitting = pages * PAGE_TOKENS;
        let advice = if pages > 0 { format!("Use a window that fits (-c {fitting}), or") } else { "To run it,".into() };
        format!("{name} with a window of {window} tokens needs {cause}. {advice} {way_out}.")
    }

    fn plan(&self, window: usize, nodes: usize, threads: usize) -> Plan {
        let Options { parallel, batch_size, kv_memory, checkpoints, .. } = *self.options;
        let [weights, shared, per_stream, page, state] = self.sizes(window);
        let (arena, kv_per_stream) = (shared + parallel as u64 * per_stream, self.needs(window).1);
        // Checkpoints take at most half of what one window's pages leave.
        let room =
            self.memory.saturating_sub(weights + arena + kv_per_stream).checked_div(state).map(|room| room as usize);
        let states = room.map_or(0, |room| {
            (room / 2).max(room.min(parallel)).clamp(1, parallel.saturating_mul(checkpoints.saturating_add(1)))
        });
        let left = self.memory.saturating_sub(weights + arena + states as u64 * state).max(kv_per_stream);
        let kv_budget = kv_memory.map_or(left, |cap| cap.min(left));
        let kv = kv_memory.unwrap_or(kv_per_stream.saturating_mul(parallel as u64)).min(kv_budget) / page * page;
        Plan {
            window,
            parallel,
            batch_size,
            device: self.options.device,
            threads,
            nodes,
            weights_bytes: weights,
            arena_shared_bytes: shared,
            arena_per_stream_bytes: per_stream,
            arena_bytes: arena,
            page_tokens: PAGE_TOKENS,
            page_bytes: page,
            kv_bytes_per_stream: kv_per_stream,
            kv_bytes: kv,
            state_bytes: state,
            states,
            total_bytes: weights + arena + kv + states as u64 * state,
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} streams × {} tokens, {} threads, ", self.parallel, self.window, self.threads)?;
        write!(f, "{} nodes; weights {}, ", self.nodes, Bytes(self.weights_bytes))?;
        write!(f, "arena {} ({} shared, ", Bytes(self.arena_bytes), Bytes(self.arena_shared_bytes))?;
        write!(f, "{} per stream), KV up to {} ", Bytes(self.arena_per_stream_bytes), Bytes(self.kv_bytes))?;
        write!(f, "({} per stream)", Bytes(self.kv_bytes_per_stream))?;
        if self.states > 0 {
            write!(f, ", up to {} states of {}", self.states, Bytes(self.state_bytes))?;
        }
        write!(f, "; total {}", Bytes(self.total_bytes))
    }
}

/// A size as people read it.
pub(crate) struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.max(1).ilog2() / 10).min(4) {
            0 => write!(f, "{} B", self.0),
            power => {
                let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
                write!(f, "{:.1} {unit}", self.0 as f64 / (1u64 << (10 * power)) as f64)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// A model trained on 4,096 tokens: 100 MiB of weights, 10 shared, 1 per stream and 1 per page.
    fn plan(memory: u64, options: Options) -> Result<Plan> {
        let footprint =
            |_| Footprint { state: 0, weights: 100 << 20, shared: 10 << 20, per_stream: 1 << 20, pages: [1 << 20, 0] };
        let planner = Planner {
            name: "m",
            options: &options,
            layout: StateLayout::default(),
            memory: memory * MIB,
            footprint: &footprint,
        };
        Ok(planner.plan(planner.window(4096)?, 7, 2))
    }

    fn refusal(memory: u64, options: Options) -> String {
        match plan(memory, options) {
            Err(Error::OutOfMemory(message)) => message,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn the_pool_is_a_window_per_stream_or_what_memory_has_left() {
        let roomy = plan(10_000, Options::default()).unwrap();
        assert_eq!((roomy.window, roomy.arena_bytes, roomy.kv_bytes), (4096, 14 * MIB, 512 * MIB));
        assert_eq!(roomy.total_bytes, 626 * MIB);
        let tight = plan(314, Options::default()).unwrap();
        assert_eq!((tight.window, tight.kv_bytes, tight.total_bytes), (4096, 200 * MIB, 314 * MIB));
    }

    #[test]
    fn the_default_window_is_cut_to_what_one_stream_can_hold() {
        let cut = plan(161, Options { parallel: 64, ..Options::default() }).unwrap();
        assert_eq!((cut.window, cut.kv_bytes), (50 * 32, 50 * MIB));
        let capped = plan(10_000, Options { kv_memory: Some(7 * MIB + 5), ..Options::default() }).unwrap();
        assert_eq!((capped.window, capped.kv_bytes), (7 * 32, 7 * MIB));
    }

    #[test]
    fn a_window_that_cannot_fit_is_refused_with_one_that_would() {
        let asked = Options { window: Some(2000), ..Options::default() };
        assert!(
            refusal(161, asked.clone())
                .contains("174.0 MiB of memory, but 161.0 MiB is available. Use a window that fits (-c 1440)")
        );
        let message = refusal(10_000, Options { kv_memory: Some(7 * MIB), ..asked });
        assert!(message.contains("(-c 224)") && message.contains("--kv-memory"), "{message}");
        let message = refusal(111, Options::default());
        assert!(message.contains("smaller model") && !message.contains("-c"), "{message}");
    }
}
