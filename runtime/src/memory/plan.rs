//! How much memory a model will take, worked out from its header before anything is allocated.

use std::fmt;

use tallow_models::Definition;

use super::Room;
use super::host;
use crate::exec::{self, Footprint, PAGE_TOKENS, StateLayout, pages_for};
use crate::{Device, Error, Options, Result};

/// The memory that a model takes with given options. [`Display`](fmt::Display) gives it in one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The context length: the tokens that each stream can hold.
    pub window: usize,
    /// Streams that run at once.
    pub parallel: usize,
    /// The most tokens in one step.
    pub batch_size: usize,
    /// Where it runs.
    pub device: Device,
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
    /// How many states there is room for: one for each running stream, and the rest as checkpoints.
    pub states: usize,
    /// `weights_bytes + arena_bytes + kv_bytes + states × state_bytes`.
    pub total_bytes: u64,
}

impl Plan {
    /// The plan for a model and its draft model in `room`, or an error that says what would make them fit.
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
        let window = planner.choose_window(definition.trained_window)?;
        Ok(planner.plan(window, definition.text.graph.nodes.len(), threads))
    }

    pub(crate) fn log_window(&self, definition: &Definition, options: &Options) {
        let trained = definition.trained_window;
        let window = self.window;
        if window > trained {
            tracing::warn!(
                "the model was trained on {trained} tokens, so it will answer badly in the rest of {window}"
            );
        } else if window < trained && options.window.is_none() {
            tracing::info!("the window is cut from the trained {trained} tokens to the {window} that memory holds");
        }
    }
}

/// The bytes of each part of a model, at one context length.
struct Sizes {
    weights: u64,
    arena_shared: u64,
    arena_per_stream: u64,
    page: u64,
    /// The pages of one full window.
    kv_per_stream: u64,
    /// One stream's ring of sliding-window pages, and its recurrent state.
    state: u64,
}

impl Sizes {
    /// What a lone stream needs besides its KV pages.
    fn fixed(&self) -> u64 {
        self.weights + self.arena_shared + self.arena_per_stream + self.state
    }

    /// All that a lone stream needs.
    fn minimum(&self) -> u64 {
        self.fixed().saturating_add(self.kv_per_stream)
    }
}

/// Chooses a context length at which a lone stream fits, and then shares the rest of memory between states and pages.
struct Planner<'a> {
    /// The model's name, for errors.
    name: &'a str,
    options: &'a Options,
    layout: StateLayout,
    /// The bytes that the model may take.
    memory: u64,
    /// What the executor needs at a given context length.
    footprint: &'a dyn Fn(usize) -> Footprint,
}

impl Planner<'_> {
    fn sizes(&self, window: usize) -> Sizes {
        let footprint = (self.footprint)(window);
        let [full_page, sliding_page] = footprint.pages;
        // If every layer has a sliding window, pages hold nothing, but they still tell which tokens are cached. Such a
        // page counts as one byte, so that a pool's size in bytes still gives its number of pages.
        let page = full_page.max(1) as u64;
        Sizes {
            weights: footprint.weights as u64,
            arena_shared: footprint.shared as u64,
            arena_per_stream: footprint.per_stream as u64,
            page,
            kv_per_stream: page.saturating_mul(pages_for(window) as u64),
            state: (self.layout.ring_pages * sliding_page + footprint.state) as u64,
        }
    }

    /// Whether a lone stream can fill a window of this length.
    fn fits(&self, window: usize) -> bool {
        let sizes = self.sizes(window);
        sizes.minimum() <= self.memory && self.options.kv_memory.is_none_or(|cap| sizes.kv_per_stream <= cap)
    }

    /// The context length that the options ask for, which must fit. Without one it is `trained`, cut to what fits.
    fn choose_window(&self, trained: usize) -> Result<usize> {
        let wanted = self.options.window.unwrap_or(trained);
        if self.fits(wanted) {
            return Ok(wanted);
        }
        let fitting_pages = self.max_fitting_pages(pages_for(wanted));
        if fitting_pages == 0 {
            return Err(self.out_of_memory(PAGE_TOKENS, 0));
        }
        if self.options.window.is_some() {
            return Err(self.out_of_memory(wanted, fitting_pages));
        }
        Ok(fitting_pages * PAGE_TOKENS)
    }

    /// The pages of the longest window that fits, by binary search below a number that is known to be `too_many`.
    fn max_fitting_pages(&self, mut too_many: usize) -> usize {
        let mut fitting = 0;
        while too_many - fitting > 1 {
            let middle = usize::midpoint(fitting, too_many);
            if self.fits(middle * PAGE_TOKENS) {
                fitting = middle;
            } else {
                too_many = middle;
            }
        }
        fitting
    }

    /// The error for a `window` that does not fit, where one of `fitting_pages` would.
    fn out_of_memory(&self, window: usize, fitting_pages: usize) -> Error {
        let sizes = self.sizes(window);
        // The cap on KV memory gets the blame only if memory has room for all that the cap allows.
        let binding_cap =
            self.options.kv_memory.filter(|&cap| cap < sizes.kv_per_stream && sizes.fixed() + cap <= self.memory);
        let cause;
        let way_out;
        let suggested_pages;
        if let Some(cap) = binding_cap {
            let needed = Bytes(sizes.kv_per_stream);
            cause = format!("{needed} of KV pages, but the KV memory is capped at {}", Bytes(cap));
            way_out = "raise the cap (--kv-memory)";
            suggested_pages = fitting_pages;
        } else {
            let memory = if matches!(self.options.device, Device::Cuda(_)) { "the GPU's memory" } else { "memory" };
            cause = format!("{} of {memory}, but {} is available", Bytes(sizes.minimum()), Bytes(self.memory));
            way_out = "use a smaller model, quantization or batch size";
            // Free memory drifts, so a tenth is taken off. The suggested window should still fit when it is tried.
            suggested_pages = fitting_pages - fitting_pages / 10;
        }
        let advice = match suggested_pages {
            0 => "To run it,".to_owned(),
            pages => format!("Use a window that fits (-c {}), or", pages * PAGE_TOKENS),
        };
        let name = self.name;
        Error::OutOfMemory(format!("{name} with a window of {window} tokens needs {cause}. {advice} {way_out}."))
    }

    /// How many states to make room for, out of the `spare_bytes` that the weights, the arena and one window's pages
    /// leave. It is 0 for a model without states, and otherwise at least 1.
    fn state_count(&self, spare_bytes: u64, state_bytes: u64) -> usize {
        if state_bytes == 0 {
            return 0;
        }
        let Options { parallel, checkpoints, .. } = *self.options;
        let fitting = (spare_bytes / state_bytes) as usize;
        // Running streams may take all of the spare memory. Checkpoints are added only up to half of it.
        let affordable = fitting.min(parallel).max(fitting / 2);
        let wanted = parallel.saturating_mul(checkpoints.saturating_add(1));
        affordable.clamp(1, wanted)
    }

    fn plan(&self, window: usize, nodes: usize, threads: usize) -> Plan {
        let Options { parallel, batch_size, device, kv_memory, .. } = *self.options;
        let sizes = self.sizes(window);
        let arena_bytes = sizes.arena_shared + parallel as u64 * sizes.arena_per_stream;

        let spare_bytes = self.memory.saturating_sub(sizes.weights + arena_bytes + sizes.kv_per_stream);
        let states = self.state_count(spare_bytes, sizes.state);
        let bytes_without_kv = sizes.weights + arena_bytes + states as u64 * sizes.state;

        // One window's pages count as available in any case, since the window was chosen so that a lone stream fits.
        let kv_available = self.memory.saturating_sub(bytes_without_kv).max(sizes.kv_per_stream);
        let kv_wanted = kv_memory.unwrap_or(sizes.kv_per_stream.saturating_mul(parallel as u64));
        let pages = kv_wanted.min(kv_available) / sizes.page;
        let kv_bytes = pages * sizes.page;
        Plan {
            window,
            parallel,
            batch_size,
            device,
            threads,
            nodes,
            weights_bytes: sizes.weights,
            arena_shared_bytes: sizes.arena_shared,
            arena_per_stream_bytes: sizes.arena_per_stream,
            arena_bytes,
            page_tokens: PAGE_TOKENS,
            page_bytes: sizes.page,
            kv_bytes_per_stream: sizes.kv_per_stream,
            kv_bytes,
            state_bytes: sizes.state,
            states,
            total_bytes: bytes_without_kv + kv_bytes,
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

/// Displays a number of bytes in binary units, such as `1.5 GiB`.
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
        Ok(planner.plan(planner.choose_window(4096)?, 7, 2))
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
