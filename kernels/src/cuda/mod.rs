//! The kernels of `kernels/cuda`, on Candle's CUDA device or in the emulator.
//!
//! Each op is a function that describes a [`Launch`], and a [`Gpu`] runs launches, at once or as a graph.
//!
//! | File | What it holds |
//! |---|---|
//! | `gpu.rs`, `span.rs`, `launch.rs` | The device, its memory, and a launch |
//! | `driver.rs`, `emulator.rs` | The two things that can be behind a [`Gpu`] |
//! | `packing.rs` | Weights in the order of the tensor cores' fragments |
//! | `value.rs`, `description.rs` | Activations, and the batch, as kernels read them |
//! | `matmul.rs`, `tiling.rs`, `experts.rs`, `attention/`, `recurrent.rs`, `rows.rs`, `candidates.rs` | The ops |
//! | `plain/` | The kernels that go with Candle's matmul, which are not batch-invariant |

pub mod attention;
pub mod candidates;
mod description;
#[cfg(feature = "cuda")]
mod driver;
mod emulator;
pub mod experts;
mod gpu;
mod launch;
pub mod matmul;
mod packing;
pub mod plain;
pub mod recurrent;
pub mod rows;
mod span;
mod tiling;
mod value;

pub use description::{Description, Section};
pub use emulator::Emulator;
pub use gpu::{Counters, Gpu, Graph, free_memory};
pub use launch::Launch;
pub use packing::{Layout, STRIP};
pub use span::Span;
pub use tiling::{Tiling, VARIANTS};
pub use value::Value;

/// Threads in a warp.
const WARP: usize = 32;

/// Bytes in an `f32` or a `u32`.
const WORD: usize = 4;
