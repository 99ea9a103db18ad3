//! Sharing out memory between a model's parts, once it is known where they run.

use super::{Plan, Room};
use crate::exec::{Footprint, Footprints, MAX_SNAPSHOTS, PAGE_TOKENS, Placement, StateLayout, pages_for};
use crate::files::Bytes;
use crate::{Error, Options, Result, Speculation};

/// The bytes of each part of a model in one memory, at one context length.
struct Sizes {
    weights: u64,
    mapped: u64,
    arena_shared: u64,
    arena_per_stream: u64,
    page: u64,
    /// The pages of one full window.
    kv_per_stream: u64,
    /// One stream's ring of sliding-window pages, and its recurrent state.
    state: u64,
}

impl Sizes {
    fn of(footprint: Footprint, layout: StateLayout, window: usize) -> Sizes {
        let [full_page, sliding_page] = footprint.pages;
        Sizes {
            weights: footprint.weights as u64,
            mapped: footprint.mapped as u64,
            arena_shared: footprint.shared as u64,
            arena_per_stream: footprint.per_stream as u64,
            page: full_page as u64,
            kv_per_stream: (full_page as u64).saturating_mul(pages_for(window) as u64),
            state: (layout.ring_pages * sliding_page + footprint.state) as u64,
        }
    }

    fn arena(&self, streams: usize) -> u64 {
        self.arena_shared + streams as u64 * self.arena_per_stream
    }

    fn without_kv(&self, streams: usize, states: usize) -> u64 {
        self.weights + self.arena(streams) + states as u64 * self.state
    }

    /// What a lone stream needs besides its KV pages.
    fn fixed(&self) -> u64 {
        self.weights + self.arena_shared + self.arena_per_stream + self.state
    }

    /// All that a lone stream needs.
    fn minimum(&self) -> u64 {
        self.fixed().saturating_add(self.kv_per_stream)
    }
}

/// A model's sizes in one memory, and the bytes that it may take of that.
struct Share {
    /// What errors call the memory.
    name: &'static str,
    sizes: Sizes,
    available: u64,
}

/// Chooses a context length at which a lone stream fits, and then shares the rest of memory between states and pages.
pub(super) struct Planner<'a> {
    /// The model's name, for errors.
    pub name: &'a str,
    pub options: &'a Options,
    pub layout: StateLayout,
    pub room: Room,
    /// What the executor needs at a given context length.
    pub footprints: Box<dyn Fn(usize) -> Footprints + 'a>,
}

/// The KV pages of one full window, in both memories.
fn kv_per_stream([device, host]: &[Share; 2]) -> u64 {
    device.sizes.kv_per_stream.saturating_add(host.sizes.kv_per_stream)
}

impl Planner<'_> {
    /// The device's share and then the host's, which is empty unless the device is a GPU.
    fn shares(&self, window: usize) -> [Share; 2] {
        let Footprints { mut device, host } = (self.footprints)(window);
        // If every layer on the device has a sliding window, its pages hold nothing, but they still tell which tokens
        // are cached. Such a page counts as one byte, so that a pool's size in bytes still gives its number of pages.
        device.pages[0] = device.pages[0].max(1);
        let name = if self.options.is_for_gpu() { "the GPU's memory" } else { "memory" };
        [
            Share { name, sizes: Sizes::of(device, self.layout, window), available: self.room.memory },
            Share { name: "the host's memory", sizes: Sizes::of(host, self.layout, window), available: self.room.host },
        ]
    }

    /// What a lone stream with this window needs of the device.
    pub fn device_bytes(&self, window: usize) -> u64 {
        self.shares(window)[0].sizes.minimum()
    }

    /// Whether a lone stream can fill a window of this length.
    fn fits(&self, window: usize) -> bool {
        let shares = self.shares(window);
        let is_under_cap = self.options.kv_memory.is_none_or(|cap| kv_per_stream(&shares) <= cap);
        is_under_cap && shares.iter().all(|share| share.sizes.minimum() <= share.available)
    }

    /// The context length that the options ask for, which must fit. Without one it is `trained`, cut to what fits.
    pub fn choose_window(&self, trained: usize) -> Result<usize> {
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
        let shares = self.shares(window);
        let Share { name: memory, sizes, available } =
            shares.iter().find(|share| share.sizes.minimum() > share.available).unwrap_or(&shares[0]);
        // The cap on KV memory gets the blame only if memory has room for all that the cap allows.
        let is_binding =
            |&cap: &u64| cap < kv_per_stream(&shares) && sizes.fixed() + cap.min(sizes.kv_per_stream) <= *available;
        let binding_cap = self.options.kv_memory.filter(is_binding);
        let cause;
        let way_out;
        let suggested_pages;
        if let Some(cap) = binding_cap {
            let needed = Bytes(kv_per_stream(&shares));
            cause = format!("{needed} of KV pages, but the KV memory is capped at {}", Bytes(cap));
            way_out = "raise the cap (--kv-memory)";
            suggested_pages = fitting_pages;
        } else {
            cause = format!("{} of {memory}, but {} is available", Bytes(sizes.minimum()), Bytes(*available));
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

    /// How many states a memory has room for, beside the weights, the arena and one window's pages. It is at least 1,
    /// or None if no part of a state is there.
    fn state_count(&self, Share { sizes, available, .. }: &Share) -> Option<usize> {
        let Options { parallel, checkpoints, .. } = *self.options;
        let spare_bytes = available.saturating_sub(sizes.without_kv(parallel, 0) + sizes.kv_per_stream);
        let fitting = spare_bytes.checked_div(sizes.state)? as usize;
        // Running streams may take all of the spare memory. Checkpoints and snapshots are added only up to half of it.
        let affordable = fitting.min(parallel).max(fitting / 2);
        let takes_snapshots = self.layout.is_recurrent() && self.options.speculation != Speculation::Off;
        let per_stream = checkpoints.saturating_add(1 + if takes_snapshots { MAX_SNAPSHOTS } else { 0 });
        let wanted = parallel.saturating_mul(per_stream);
        Some(affordable.clamp(1, wanted))
    }

    /// It leaves out what does not follow from memory: the threads, the graph's sizes and the placement.
    pub fn plan(&self, window: usize) -> Plan {
        let Options { parallel, batch_size, device, kv_memory, .. } = *self.options;
        let shares = self.shares(window);
        let [Share { sizes, .. }, Share { sizes: host, .. }] = &shares;
        let states = shares.iter().filter_map(|share| self.state_count(share)).min().unwrap_or(0);

        // One window's pages count as available in any case, since the window was chosen so that a lone stream fits.
        let available_pages = |Share { sizes, available, .. }: &Share| {
            let bytes = available.saturating_sub(sizes.without_kv(parallel, states)).max(sizes.kv_per_stream);
            bytes.checked_div(sizes.page)
        };
        let all_windows = (pages_for(window) as u64).saturating_mul(parallel as u64);
        let wanted_pages = kv_memory.map_or(all_windows, |cap| cap / (sizes.page + host.page));
        let pages = shares.iter().filter_map(available_pages).fold(wanted_pages, u64::min);
        Plan {
            window,
            parallel,
            batch_size,
            device,
            weights_bytes: sizes.weights,
            mapped_bytes: sizes.mapped + host.mapped,
            holds_mapped: true,
            arena_shared_bytes: sizes.arena_shared,
            arena_per_stream_bytes: sizes.arena_per_stream,
            arena_bytes: sizes.arena(parallel),
            page_tokens: PAGE_TOKENS,
            page_bytes: sizes.page,
            kv_bytes_per_stream: sizes.kv_per_stream,
            kv_bytes: pages * sizes.page,
            state_bytes: sizes.state,
            states,
            total_bytes: sizes.without_kv(parallel, states) + pages * sizes.page,
            host_bytes: host.without_kv(parallel, states) + pages * host.page,
            threads: 0,
            nodes: 0,
            layers: 0,
            gpu_layers: 0,
            cpu_moe_layers: 0,
            placement: Placement::Cpu,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// A model trained on 4,096 tokens: 100 MiB of weights, 10 shared, 1 per stream and 1 per page.
    fn plan(memory: u64, options: Options) -> Result<Plan> {
        let device = Footprint {
            state: 0,
            mapped: 0,
            weights: 100 << 20,
            shared: 10 << 20,
            per_stream: 1 << 20,
            pages: [1 << 20, 0],
        };
        let planner = Planner {
            name: "m",
            options: &options,
            layout: StateLayout::default(),
            room: Room { memory: memory * MIB, ..Room::default() },
            footprints: Box::new(|_| Footprints { device, ..Footprints::default() }),
        };
        Ok(planner.plan(planner.choose_window(4096)?))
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
