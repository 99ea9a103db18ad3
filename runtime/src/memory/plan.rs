//! How much memory a model will take, worked out from its header before anything is allocated.

use std::fmt;

use tallow_models::Definition;

use super::Room;
use super::fit::{MIN_FITTED_WINDOW, MIN_WINDOW_OF_ASKED_SPLIT, Placements, SplitFlags};
use super::host;
use super::planner::Planner;
use crate::exec::{self, Placement, Split};
use crate::files::Bytes;
use crate::{Device, Error, Options, Result};

/// The window is not cut below this to keep mapped weights in memory.
const MIN_WINDOW_BESIDE_MAPPED: usize = 4096;

/// The memory that a model takes with given options. [`Display`](fmt::Display) gives it in one line.
///
/// On a GPU, every size but `host_bytes` and `mapped_bytes` is of the GPU's memory.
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
    /// The weights that are resident, as they are held.
    pub weights_bytes: u64,
    /// The weights that are [mapped](Options::mmap) on the host. The system keeps as many of them in memory as it can.
    pub mapped_bytes: u64,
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
    /// The model's layers, with its output counted as the last.
    pub layers: usize,
    /// How many of the last layers are on a GPU.
    pub gpu_layers: usize,
    /// In how many of the first layers the routed experts are on the CPU, where the rest of some is on a GPU.
    pub cpu_moe_layers: usize,
    /// On a GPU, the most that the model takes of the host's memory too. 0 on other devices.
    pub host_bytes: u64,
    pub(crate) placement: Placement,
    /// Whether memory has room for all the mapped weights besides.
    pub(crate) holds_mapped: bool,
}

impl Plan {
    /// The plan for a model and its draft model in `room`, or an error that says what would make them fit.
    pub(crate) fn within(
        room: Room,
        definition: &Definition,
        draft: Option<&Definition>,
        options: &Options,
    ) -> Result<Plan> {
        let in_all_of_room = Plan::filling(room, definition, draft, options)?;
        let mapped_bytes = in_all_of_room.mapped_bytes;
        if mapped_bytes == 0 {
            return Ok(in_all_of_room);
        }
        // Mapped weights need memory too, or each step would read them from the disk. They are left all that they can use, or
        // else most of it, as long as that leaves a useful window.
        let host_room = if options.is_for_gpu() { room.host } else { room.memory };
        let min_window = in_all_of_room.window.min(MIN_WINDOW_BESIDE_MAPPED);
        for left in [mapped_bytes, host_room / 4 * 3] {
            let rest = host_room.saturating_sub(left);
            let room = if options.is_for_gpu() { Room { host: rest, ..room } } else { Room { memory: rest, ..room } };
            if let Ok(plan) = Plan::filling(room, definition, draft, options)
                && plan.window >= min_window
            {
                return Ok(Plan { holds_mapped: left >= mapped_bytes, ..plan });
            }
        }
        Ok(Plan { holds_mapped: in_all_of_room.resident_host_bytes() + mapped_bytes <= host_room, ..in_all_of_room })
    }

    fn resident_host_bytes(&self) -> u64 {
        if matches!(self.device, Device::Cuda(_)) { self.host_bytes } else { self.total_bytes }
    }

    /// The plan that may take all of `room`, and leaves none for mapped weights.
    fn filling(room: Room, definition: &Definition, draft: Option<&Definition>, options: &Options) -> Result<Plan> {
        let threads = host::threads(options);
        let kernels = options.chosen_kernels()?;
        let options = &Options { kv_memory: room.kv, ..options.clone() };
        let graph = &definition.text.graph;
        let planner = |placement| Planner {
            name: &definition.name,
            options,
            layout: exec::state_layout(definition, options),
            room,
            footprints: Box::new(move |window| {
                exec::footprints(definition, draft, placement, kernels, options, threads, window)
            }),
        };
        let placements = Placements { graph, options };
        let fitted_window = options.window.unwrap_or(definition.trained_window.min(MIN_FITTED_WINDOW));
        let device_bytes = |placement| planner(placement).device_bytes(fitted_window);
        let placement = placements.choose(|placement| device_bytes(placement) <= room.memory)?;

        let planner = planner(placement);
        let min_window = options.window.unwrap_or(fitted_window.min(MIN_WINDOW_OF_ASKED_SPLIT));
        if matches!(placement, Placement::Gpu(_)) && planner.device_bytes(min_window) > room.memory {
            // Free memory drifts, so a little is taken off. The split should still fit when it is tried.
            let fitting = placements.best(|placement| device_bytes(placement) <= room.memory / 32 * 31);
            return Err(Error::OutOfMemory(format!(
                "{} with {} and a window of {min_window} tokens needs {} of the GPU's memory, but {} is available. \
                 Use a split that fits ({}), or name none and let Tallow choose.",
                definition.name,
                placements.flags(placement),
                Bytes(planner.device_bytes(min_window)),
                Bytes(room.memory),
                placements.flags(fitting),
            )));
        }
        let window = planner.choose_window(definition.trained_window)?;
        let SplitFlags { gpu_layers, cpu_moe_layers } = placements.flags(placement);
        let layers = graph.layers() + 1;
        Ok(Plan {
            threads,
            nodes: graph.nodes.len(),
            layers,
            gpu_layers,
            cpu_moe_layers,
            placement,
            ..planner.plan(window)
        })
    }

    /// Logs where the model runs, unless that is simply the CPU.
    pub(crate) fn log_placement(&self) {
        let Plan { device, layers, gpu_layers, cpu_moe_layers, .. } = *self;
        if !matches!(device, Device::Cuda(_)) || (gpu_layers == layers && cpu_moe_layers == 0) {
            if matches!(self.placement, Placement::Gpu(Split { cpu_tables: true, .. })) {
                tracing::info!("the model runs on {device}, but for its tables of embeddings, which are on the CPU");
            } else if device != Device::Cpu {
                tracing::info!("the model runs on {device}");
            }
            return;
        }
        let experts = match cpu_moe_layers {
            0 => String::new(),
            count => format!(", and the experts of the first {count} on the CPU"),
        };
        let flags = SplitFlags { gpu_layers, cpu_moe_layers };
        tracing::info!("the model is split as by {flags}: {gpu_layers} of {layers} layers run on {device}{experts}");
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
        write!(f, "; total {}", Bytes(self.total_bytes))?;
        if self.host_bytes > 0 {
            write!(f, " on {}, and {} on the host", self.device, Bytes(self.host_bytes))?;
        }
        if self.mapped_bytes > 0 {
            write!(f, ", and {} of mapped weights", Bytes(self.mapped_bytes))?;
        }
        Ok(())
    }
}
