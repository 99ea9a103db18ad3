//! What this machine, and the limits set on this process, allow.

use std::collections::HashSet;
use std::fs::read_to_string;

use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::Room;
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

/// The physical cores that affinity and the cgroup quota allow. A second thread on a core only shares its vector units.
fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let siblings = |cpu| read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
    let cores = read_to_string("/proc/thread-self/status").ok().and_then(|status| cores_allowed(&status, siblings));
    cores.or_else(|| System::physical_core_count().ok()).map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// Counts the cores behind the CPUs that a Linux `status` file allows. `siblings` is the same for CPUs of one core.
fn cores_allowed(status: &str, siblings: impl Fn(usize) -> Option<String>) -> Option<usize> {
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    let mut cores = HashSet::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let cpus = first.parse().ok()?..=last.parse().ok()?;
        cores.extend(cpus.filter_map(&siblings));
    }
    Some(cores.len()).filter(|&count| count > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_allowed_cpus_of_one_core_count_once() {
        let siblings = |cpu: usize| Some(format!("{},{}", cpu % 8, cpu % 8 + 8));
        let count = |list: &str| cores_allowed(&format!("Name:\tx\nCpus_allowed_list:\t{list}\n"), siblings);
        assert_eq!([count("0-15"), count("0-1,8-9"), count("3,11,12"), count("?")], [Some(8), Some(2), Some(2), None]);
    }
}
