//! A real GPU. Candle opens it and owns its memory, and a launch is a custom op of Candle's that calls cudarc.

use std::collections::HashMap;
use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda_backend::cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute, CUresult};
use candle_core::cuda_backend::cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaModule, CudaStream, DevicePtr, DeviceRepr, DriverError, LaunchConfig,
    PushKernelArg, result,
};
use candle_core::cuda_backend::cudarc::nvrtc::Ptx;
use candle_core::cuda_backend::{CudaStorageSlice, WrapErr};
use candle_core::{CpuStorage, CudaStorage, Device, InplaceOp1, Layout, bail};

use super::{Launch, Span};

/// The name and the binary of each file of kernels.
const MODULES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// The shared memory that every GPU from sm_80 on can give a block, once the kernel has asked for it.
const MOST_SHARED_BYTES: i32 = 99 << 10;

/// Each GPU's device is opened once and never dropped. Dropping its cuBLAS handle would wait for the whole GPU, which
/// spoils a graph that another model is capturing, and would panic if the GPU is lost.
static DEVICES: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());

/// Room for any kernel's struct. The driver copies only as many bytes as the kernel's own struct has.
#[repr(C)]
struct Arguments([u64; 128]);

// SAFETY: it is plain integers.
unsafe impl DeviceRepr for Arguments {}

/// A GPU's context, or a message that says what is wrong and what to do.
fn context(ordinal: usize) -> Result<Arc<CudaContext>, String> {
    let explain = |DriverError(code)| match code {
        CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_INVALID_DEVICE => {
            format!("there is no GPU cuda:{ordinal}. See nvidia-smi for those there are, or use --device cpu.")
        }
        _ => format!(
            "NVIDIA's driver cannot open cuda:{ordinal} ({code:?}). Install or upgrade it, or use --device cpu."
        ),
    };
    let context = CudaContext::new(ordinal).map_err(explain)?;
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(explain)?;
    let [has, needs] = [version as u32, sys::CUDA_VERSION].map(|version| (version / 1000, version % 1000 / 10));
    if has < needs {
        return Err(format!(
            "NVIDIA's driver is too old: it runs CUDA {}.{}, and this build needs {}.{}. \
             Upgrade it, or build with an older toolkit.",
            has.0, has.1, needs.0, needs.1
        ));
    }
    match context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR).map_err(explain)? {
        8.. => Ok(context),
        _ => Err(format!("cuda:{ordinal} is older than Ampere (sm_80). Use another GPU, or --device cpu.")),
    }
}

/// The bytes that are free on a GPU.
pub(super) fn free_memory(ordinal: usize) -> Result<u64, String> {
    let free =
        context(ordinal)?.mem_get_info().map_err(|cause| format!("cuda:{ordinal} does not tell its memory: {cause}."));
    Ok(free?.0 as u64)
}

/// The address at which a tensor's storage starts.
pub(super) fn address(storage: &CudaStorage) -> candle_core::Result<u64> {
    let stream = &storage.device.cuda_stream();
    // `device_ptr` also returns a guard that orders the work of several streams. Tallow synchronizes them itself.
    Ok(match &storage.slice {
        CudaStorageSlice::U8(slice) => slice.device_ptr(stream).0,
        CudaStorageSlice::U32(slice) => slice.device_ptr(stream).0,
        CudaStorageSlice::F16(slice) => slice.device_ptr(stream).0,
        CudaStorageSlice::F32(slice) => slice.device_ptr(stream).0,
        _ => bail!("no kernel takes this type"),
    })
}

pub(super) struct Driver {
    device: Device,
    /// Candle's stream, which stands for another one on each thread.
    stream: Arc<CudaStream>,
    loaded: Mutex<Loaded>,
}

/// Kernels are loaded when they are first launched.
#[derive(Default)]
struct Loaded {
    modules: HashMap<&'static str, Arc<CudaModule>>,
    functions: HashMap<&'static str, CudaFunction>,
}

impl Driver {
    pub fn open(ordinal: usize) -> Result<Driver, String> {
        let name = context(ordinal)?.name().unwrap_or_default();
        let explain = |cause| format!("cannot use cuda:{ordinal} ({name}): {cause}. Try --device cpu.");
        let device = match DEVICES.lock().unwrap_or_else(PoisonError::into_inner).entry(ordinal) {
            Entry::Occupied(open) => open.get().clone(),
            Entry::Vacant(place) => place.insert(Device::new_cuda(ordinal).map_err(explain)?).clone(),
        };
        let stream = device.as_cuda_device().map_err(explain)?.cuda_stream();
        Ok(Driver { device, stream, loaded: Mutex::default() })
    }

    pub fn device(&self) -> Device {
        self.device.clone()
    }

    /// The stream's handle, for a call that cudarc does not wrap for bare addresses.
    fn bound_stream(&self) -> candle_core::Result<sys::CUstream> {
        self.stream.context().bind_to_thread().w()?;
        Ok(self.stream.cu_stream())
    }

    /// `to` is as long as `bytes`.
    pub fn upload(&self, bytes: &[u8], to: &Span) -> candle_core::Result<()> {
        // SAFETY: the span keeps that much memory alive. `bytes` is pageable, so the driver has read it on return.
        unsafe { result::memcpy_htod_async(to.address(), bytes, self.bound_stream()?) }.w()
    }

    /// `from` is as long as `bytes`.
    pub fn download(&self, from: &Span, bytes: &mut [u8]) -> candle_core::Result<()> {
        // SAFETY: the span keeps that much memory alive, and the copy has ended before `bytes` is given back.
        unsafe { result::memcpy_dtoh_async(bytes, from.address(), self.bound_stream()?) }.w()?;
        self.stream.synchronize().w()
    }

    /// `to` is as long as `from`.
    pub fn copy(&self, from: &Span, to: &Span) -> candle_core::Result<()> {
        // SAFETY: the spans keep that much memory alive, and Candle frees it in the stream's order.
        unsafe { result::memcpy_dtod_async(to.address(), from.address(), from.size(), self.bound_stream()?) }.w()
    }

    fn function(&self, kernel: &'static str) -> candle_core::Result<CudaFunction> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = loaded.functions.get(kernel) {
            return Ok(function.clone());
        }
        let Some(&(file, binary)) = MODULES.iter().find(|(file, _)| kernel.starts_with(file)) else {
            bail!("there is no kernel {kernel}")
        };
        self.stream.context().bind_to_thread().w()?;
        if !loaded.modules.contains_key(file) {
            let module = self.stream.context().load_module(Ptx::from_binary(binary.to_vec())).w()?;
            loaded.modules.insert(file, module);
        }
        let function = loaded.modules[file].load_function(kernel).w()?;
        let shared_limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        function.set_attribute(shared_limit, MOST_SHARED_BYTES).w()?;
        loaded.functions.insert(kernel, function.clone());
        Ok(function)
    }

    pub fn launch(&self, launch: &Launch) -> candle_core::Result<()> {
        let Some(output) = launch.buffers.iter().find(|buffer| buffer.is_written) else {
            bail!("{} writes nothing", launch.kernel)
        };
        output.span.tensor.inplace_op1(&Call { launch, function: self.function(launch.kernel)? })
    }

    pub fn capture(&self, launches: &[Launch]) -> candle_core::Result<Graph> {
        // Nothing may be loaded during a capture.
        for launch in launches {
            self.function(launch.kernel)?;
        }
        // In this mode, other threads may go on loading models.
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
        let launched = launches.iter().try_for_each(|launch| self.launch(launch));
        let captured = self.stream.end_capture(sys::CUgraphInstantiate_flags(0)).w();
        match launched.and(captured)? {
            Some(graph) => Ok(Graph(graph)),
            None => bail!("the driver gave no graph"),
        }
    }
}

/// A launch, as the Candle op that runs it in place on its output.
struct Call<'a> {
    launch: &'a Launch,
    function: CudaFunction,
}

impl InplaceOp1 for Call<'_> {
    fn name(&self) -> &'static str {
        self.launch.kernel
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        bail!("the output of {} is not on the GPU", self.name())
    }

    fn cuda_fwd(&self, out: &mut CudaStorage, _: &Layout) -> candle_core::Result<()> {
        let Launch { grid, threads, shared_bytes, ref arguments, .. } = *self.launch;
        let mut padded = Arguments([0; _]);
        bytemuck::cast_slice_mut(&mut padded.0)[..arguments.len()].copy_from_slice(arguments);
        let grid_dim = grid.map(|blocks| blocks as u32).into();
        let config =
            LaunchConfig { grid_dim, block_dim: (threads as u32, 1, 1), shared_mem_bytes: shared_bytes as u32 };
        let stream = out.device.cuda_stream();
        // SAFETY: the launch's spans are as long as its numbers imply, and the kernel stays within them, as the
        // emulator shows. Candle frees their memory in the stream's order, so after the launch.
        unsafe { stream.launch_builder(&self.function).arg(&padded).launch(config) }.w().map(drop)
    }
}

pub(super) struct Graph(CudaGraph);

// SAFETY: the driver lets any thread use a graph, as long as no two do at once. This type is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    pub fn replay(&self) -> candle_core::Result<()> {
        self.0.launch().w()
    }
}
