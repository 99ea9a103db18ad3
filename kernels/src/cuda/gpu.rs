//! A GPU, real or emulated: its memory, and running launches on it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Result, Tensor};

#[cfg(feature = "cuda")]
use super::driver::{self, Driver};
use super::{Emulator, Launch, Span};

/// How often a [`Gpu`] has done each thing that a lean step avoids.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct Counters {
    pub allocations: AtomicUsize,
    pub allocated_bytes: AtomicUsize,
    pub uploads: AtomicUsize,
    pub downloads: AtomicUsize,
    pub downloaded_bytes: AtomicUsize,
    /// Those inside a graph count too.
    pub kernels: AtomicUsize,
    pub captures: AtomicUsize,
    pub replays: AtomicUsize,
}

enum Backend {
    Emulator(Mutex<Emulator>),
    #[cfg(feature = "cuda")]
    Driver(Driver),
}

/// A device that runs Tallow's CUDA kernels.
///
/// Each thread has its own queue of work on it. So a thread must [`Gpu::synchronize`] before another uses its results.
pub struct Gpu {
    device: Device,
    backend: Backend,
    counters: Arc<Counters>,
}

/// Launches that were captured as a CUDA graph, and can be replayed at the cost of one.
pub struct Graph {
    /// They keep their memory alive, and the emulator replays them one by one.
    launches: Vec<Launch>,
    #[cfg(feature = "cuda")]
    captured: Option<driver::Graph>,
}

fn locked(emulator: &Mutex<Emulator>) -> MutexGuard<'_, Emulator> {
    emulator.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(not(feature = "cuda"))]
fn needs_another_build<T>(ordinal: usize) -> std::result::Result<T, String> {
    Err(format!("cuda:{ordinal} needs a build of Tallow with --features cuda. Make one, or use --device cpu."))
}

/// The bytes that are free on a GPU. An error says what is wrong and what to do.
pub fn free_memory(ordinal: usize) -> std::result::Result<u64, String> {
    #[cfg(feature = "cuda")]
    return driver::free_memory(ordinal);
    #[cfg(not(feature = "cuda"))]
    needs_another_build(ordinal)
}

impl Gpu {
    /// Opens a real one. An error says what is wrong and what to do.
    pub fn open(ordinal: usize) -> std::result::Result<Gpu, String> {
        #[cfg(feature = "cuda")]
        return Driver::open(ordinal).map(|driver| Gpu::new(driver.device(), Backend::Driver(driver)));
        #[cfg(not(feature = "cuda"))]
        needs_another_build(ordinal)
    }

    /// One whose memory is tensors on the CPU.
    pub fn emulated(emulator: Emulator) -> Gpu {
        Gpu::new(Device::Cpu, Backend::Emulator(Mutex::new(emulator)))
    }

    fn new(device: Device, backend: Backend) -> Gpu {
        Gpu { device, backend, counters: Arc::default() }
    }

    /// Makes it count in `counters`.
    pub fn counting_in(self, counters: Arc<Counters>) -> Gpu {
        Gpu { counters, ..self }
    }

    /// The device of the tensors that its kernels take.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether a fault has spoilt it for the whole process. An emulator that has ended stands in for that.
    pub fn is_lost(&self) -> bool {
        match &self.backend {
            Backend::Emulator(emulator) => locked(emulator).has_ended(),
            #[cfg(feature = "cuda")]
            Backend::Driver(_) => self.synchronize().is_err(),
        }
    }

    /// Waits for all that this thread has given it.
    pub fn synchronize(&self) -> Result<()> {
        self.device.synchronize()
    }

    /// New memory, filled with zeros.
    pub fn allocate(&self, bytes: usize) -> Result<Span> {
        self.counters.allocations.fetch_add(1, Relaxed);
        self.counters.allocated_bytes.fetch_add(bytes, Relaxed);
        // A device has no empty buffers.
        let tensor = Tensor::zeros(bytes.max(1), DType::U8, &self.device)?;
        self.synchronize()?;
        Ok(Span::of(&tensor)?.first(bytes))
    }

    /// Copies `bytes` to the start of `to`.
    pub fn upload(&self, bytes: &[u8], to: &Span) -> Result<()> {
        self.counters.uploads.fetch_add(1, Relaxed);
        let to = to.first(bytes.len());
        match &self.backend {
            Backend::Emulator(_) => to.write_emulated(bytes),
            #[cfg(feature = "cuda")]
            Backend::Driver(driver) => driver.upload(bytes, &to),
        }
    }

    /// Waits for the launches so far, and fills `bytes` from the start of `from`.
    pub fn download(&self, from: &Span, bytes: &mut [u8]) -> Result<()> {
        self.counters.downloads.fetch_add(1, Relaxed);
        self.counters.downloaded_bytes.fetch_add(bytes.len(), Relaxed);
        let from = from.first(bytes.len());
        match &self.backend {
            Backend::Emulator(_) => from.read_emulated(|held| bytes.copy_from_slice(held)),
            #[cfg(feature = "cuda")]
            Backend::Driver(driver) => driver.download(&from, bytes),
        }
    }

    /// Copies all of `from` to the start of `to`. They must not overlap.
    pub fn copy(&self, from: &Span, to: &Span) -> Result<()> {
        let to = to.first(from.size());
        match &self.backend {
            Backend::Emulator(_) => to.write_emulated(&from.read_emulated(<[u8]>::to_vec)?),
            #[cfg(feature = "cuda")]
            Backend::Driver(driver) => driver.copy(from, &to),
        }
    }

    /// Queues a kernel.
    pub fn launch(&self, launch: &Launch) -> Result<()> {
        self.counters.kernels.fetch_add(1, Relaxed);
        match &self.backend {
            Backend::Emulator(emulator) => locked(emulator).launch(launch),
            #[cfg(feature = "cuda")]
            Backend::Driver(driver) => driver.launch(launch),
        }
    }

    /// Makes a graph of `launches`, without running them.
    pub fn capture(&self, launches: &[Launch]) -> Result<Graph> {
        self.counters.captures.fetch_add(1, Relaxed);
        match &self.backend {
            Backend::Emulator(emulator) => locked(emulator).capture().map(|()| Graph {
                launches: launches.to_vec(),
                #[cfg(feature = "cuda")]
                captured: None,
            }),
            #[cfg(feature = "cuda")]
            Backend::Driver(driver) => {
                Ok(Graph { launches: launches.to_vec(), captured: Some(driver.capture(launches)?) })
            }
        }
    }

    /// Queues all of a graph's kernels.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.counters.replays.fetch_add(1, Relaxed);
        #[cfg(feature = "cuda")]
        if let Some(captured) = &graph.captured {
            self.counters.kernels.fetch_add(graph.launches.len(), Relaxed);
            return captured.replay();
        }
        graph.launches.iter().try_for_each(|launch| self.launch(launch))
    }
}
