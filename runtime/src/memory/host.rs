//! What this machine, and the limits set on this process, allow.

use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::Room;
use super::threads::default_threads;
use crate::{Device, Error, Options, Result};

/// The memory that models may take on their device now.
pub(crate) fn room(options: &Options) -> Result<Room> {
    let free = match options.device {
        Device::Cuda(ordinal) if options.cuda_emulator.is_none() => crate::exec::free_memory(ordinal)?,
        _ => available_memory(),
    };
    let cap = options.gpu_memory.filter(|_| options.is_for_gpu());
    Ok(room_with(free.min(cap.unwrap_or(u64::MAX)), options))
}

/// The room on a device that has `free` bytes. A sixteenth is held back for the rest of the process.
pub(crate) fn room_with(free: u64, options: &Options) -> Room {
    let host = if options.is_for_gpu() { available_memory() } else { 0 };
    Room { memory: free / 16 * 15, host: host / 16 * 15, kv: options.kv_memory }
}

pub(crate) fn threads(options: &Options) -> usize {
    options.threads.unwrap_or_else(default_threads)
}

/// Lends `work` a private pool for loading or converting, and joins its threads afterwards. The engine's own team may
/// be stepping other models meanwhile.
pub(crate) fn with_thread_pool<T>(options: &Options, work: impl FnOnce(&ThreadPool) -> Result<T>) -> Result<T> {
    let builder =
        ThreadPoolBuilder::new().num_threads(threads(options)).thread_name(|index| format!("tallow-load-{index}"));
    let outcome = builder.build_scoped(ThreadBuilder::run, work);
    outcome.map_err(|cause| Error::Engine(format!("cannot start the threads that read the model: {cause}.")))?
}

/// Bytes that this process can still take without swapping or being killed.
pub(crate) fn available_memory() -> u64 {
    let Ok(mut system) = System::new() else { return u64::MAX };
    system.refresh_memory();
    let process_limits = sysinfo::get_current_pid().ok().and_then(|pid| {
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
        system.process(pid)?.cgroup_limits()
    });
    let limits = process_limits.or_else(|| system.cgroup_limits());
    // A cgroup's own "free" counts the page cache as used, although the kernel gives that back on demand.
    let in_cgroup = limits.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    match system.available_memory() {
        // The platform does not report it, which is no reason to refuse every model.
        0 => in_cgroup,
        on_machine => on_machine.min(in_cgroup),
    }
}
