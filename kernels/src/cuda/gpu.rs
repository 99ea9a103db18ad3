//! Opening a GPU, and launching on it through cudarc.

use candle_core::cuda_backend::cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute, CUresult};
use candle_core::cuda_backend::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtr, DeviceRepr, DriverError, LaunchConfig, PushKernelArg,
};
use candle_core::cuda_backend::{CudaStorageSlice, WrapErr};
use candle_core::{CudaStorage, Device, Layout, Storage, bail};

use super::Launch;

/// The start of a kernel's name, and the PTX of the module that holds that kernel.
const MODULES: [(&str, &str); 7] = {
    const RECURRENT: &str = include_str!(concat!(env!("OUT_DIR"), "/recurrent.ptx"));
    const PAGES: &str = include_str!(concat!(env!("OUT_DIR"), "/pages.ptx"));
    [
        ("decode", include_str!(concat!(env!("OUT_DIR"), "/decode.ptx"))),
        ("prefill", include_str!(concat!(env!("OUT_DIR"), "/prefill.ptx"))),
        ("project", include_str!(concat!(env!("OUT_DIR"), "/projector.ptx"))),
        ("store", PAGES),
        ("copy", PAGES),
        ("convolve", RECURRENT),
        ("delta", RECURRENT),
    ]
};

/// A block may have this much shared memory without asking.
const USUAL_SHARED_BYTES: usize = 48 << 10;

/// Room for any kernel's struct. The driver copies only as many bytes as the kernel's own struct has.
#[repr(C)]
struct Arguments([u64; 16]);

// SAFETY: it is plain integers.
unsafe impl DeviceRepr for Arguments {}

/// A GPU's context, or a message that says what is wrong and what to do.
fn context(ordinal: usize) -> Result<std::sync::Arc<CudaContext>, String> {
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

/// Opens a GPU. An error says what is wrong and what to do.
pub fn open(ordinal: usize) -> Result<Device, String> {
    let name = context(ordinal)?.name().unwrap_or_default();
    Device::new_cuda(ordinal).map_err(|cause| format!("cannot use cuda:{ordinal} ({name}): {cause}. Try --device cpu."))
}

/// The bytes that are free on a GPU.
pub fn free_memory(ordinal: usize) -> Result<u64, String> {
    let free =
        context(ordinal)?.mem_get_info().map_err(|cause| format!("cuda:{ordinal} does not tell its memory: {cause}."));
    Ok(free?.0 as u64)
}

fn address(storage: &CudaStorage, layout: &Layout, stream: &CudaStream) -> candle_core::Result<u64> {
    // `device_ptr` also returns a guard that synchronizes streams. It can be dropped, since a device has only one.
    fn at<T>(slice: &CudaSlice<T>, offset: usize, stream: &CudaStream) -> u64 {
        slice.device_ptr(stream).0 + (offset * size_of::<T>()) as u64
    }
    Ok(match &storage.slice {
        CudaStorageSlice::F32(slice) => at(slice, layout.start_offset(), stream),
        CudaStorageSlice::F16(slice) => at(slice, layout.start_offset(), stream),
        CudaStorageSlice::U32(slice) => at(slice, layout.start_offset(), stream),
        _ => bail!("no kernel takes this type"),
    })
}

pub(super) fn launch(launch: &Launch, out: &mut CudaStorage, layout: &Layout) -> candle_core::Result<()> {
    let Launch { kernel, grid, threads, shared_bytes, inputs, numbers } = *launch;
    let stream = out.device.cuda_stream();
    // A kernel's struct is the output's address, the inputs' addresses, and then the numbers.
    let mut arguments = Arguments([0; 16]);
    arguments.0[0] = address(out, layout, &stream)?;
    for (word, (storage, layout)) in
        arguments.0[1..].iter_mut().zip(inputs.iter().map(|input| input.storage_and_layout()))
    {
        let Storage::Cuda(storage) = &*storage else { bail!("an input of {kernel} is not on the GPU") };
        *word = address(storage, layout, &stream)?;
    }
    bytemuck::cast_slice_mut(&mut arguments.0[1 + inputs.len()..])[..numbers.len()].copy_from_slice(numbers);

    let Some((module, ptx)) = MODULES.iter().find(|module| kernel.starts_with(module.0)) else {
        bail!("there is no kernel {kernel}")
    };
    let function = out.device.get_or_load_custom_func(kernel, module, ptx)?;
    if shared_bytes > USUAL_SHARED_BYTES {
        function
            .set_attribute(CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as i32)
            .w()?;
    }
    let grid_dim = grid.map(|blocks| blocks as u32).into();
    let config = LaunchConfig { grid_dim, block_dim: (threads as u32, 1, 1), shared_mem_bytes: shared_bytes as u32 };
    // SAFETY: `ops.rs` has checked the tensors' shapes against the numbers, and the kernel stays within them, as the
    // emulator shows. The tensors are freed in the stream's order, so after the launch.
    unsafe { function.builder().arg(&arguments).launch(config) }.w().map(drop)
}
