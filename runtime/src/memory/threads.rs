//! How many compute threads a machine gets by default.

use std::collections::HashSet;

use sysinfo::System;

/// A core with less than this share of the fastest one's capacity is an efficiency core. ARM's little cores have under
/// half, and the middle cores of a design with three kinds have about 0.7 or more.
const MIN_CAPACITY_SHARE: f32 = 0.6;

/// The performance cores that affinity and the cgroup quota allow. A second thread on a core only shares its vector
/// units, and a thread on an efficiency core makes each op wait for its last task.
pub(super) fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let cores = linux_cores(|path| std::fs::read_to_string(path).ok())
        .or_else(tallow_kernels::cpu::performance_cores)
        .or_else(|| System::physical_core_count().ok());
    cores.map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// Counts the fastest cores among those that this thread may run on. `read` gives a file's text.
fn linux_cores(read: impl Fn(&str) -> Option<String>) -> Option<usize> {
    let of_cpu = |cpu: usize, name: &str| read(&format!("/sys/devices/system/cpu/cpu{cpu}/{name}"));
    let status = read("/proc/thread-self/status")?;
    let mut cpus = cpu_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)?;

    // Intel's hybrid processors list their performance cores.
    let listed = read("/sys/devices/cpu_core/cpus").and_then(|list| cpu_list(&list)).unwrap_or_default();
    if cpus.iter().any(|cpu| listed.contains(cpu)) {
        cpus.retain(|cpu| listed.contains(cpu));
    }
    // ARM's give each core a capacity.
    let capacity = |cpu: usize| of_cpu(cpu, "cpu_capacity").and_then(|text| text.trim().parse().ok()).unwrap_or(0.0);
    let greatest = cpus.iter().map(|&cpu| capacity(cpu)).fold(0.0, f32::max);
    cpus.retain(|&cpu| capacity(cpu) >= MIN_CAPACITY_SHARE * greatest);

    let cores: HashSet<String> = cpus.iter().filter_map(|&cpu| of_cpu(cpu, "topology/thread_siblings_list")).collect();
    Some(cores.len()).filter(|&count| count > 0)
}

/// Reads a list such as `0-3,8`.
fn cpu_list(list: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What Linux tells of a processor.
    #[derive(Clone, Copy)]
    struct Processor {
        core_of: fn(usize) -> usize,
        performance_cpus: Option<&'static str>,
        capacities: &'static [usize],
    }

    const PLAIN: Processor = Processor { core_of: |cpu| cpu, performance_cpus: None, capacities: &[] };

    fn count(processor: Processor, allowed: &str) -> Option<usize> {
        linux_cores(|path| {
            let Some(of_cpu) = path.strip_prefix("/sys/devices/system/cpu/cpu") else {
                return match path {
                    "/proc/thread-self/status" => Some(format!("Name:\tx\nCpus_allowed_list:\t{allowed}\n")),
                    _ => processor.performance_cpus.map(|list| format!("{list}\n")),
                };
            };
            let (cpu, name) = of_cpu.split_once('/').unwrap();
            let cpu: usize = cpu.parse().unwrap();
            match name {
                "cpu_capacity" => processor.capacities.get(cpu).map(|capacity| format!("{capacity}\n")),
                _ => Some((processor.core_of)(cpu).to_string()),
            }
        })
    }

    #[test]
    fn two_allowed_cpus_of_one_core_count_once() {
        let with_siblings = Processor { core_of: |cpu| cpu % 8, ..PLAIN };
        let counts = ["0-15", "0-1,8-9", "3,11,12", "?"].map(|allowed| count(with_siblings, allowed));
        assert_eq!(counts, [Some(8), Some(2), Some(2), None]);
    }

    #[test]
    fn efficiency_cores_count_only_where_no_others_are_allowed() {
        // Eight performance cores of two threads each, and then eight efficiency cores.
        let intel =
            Processor { core_of: |cpu| if cpu < 16 { cpu / 2 } else { cpu }, performance_cpus: Some("0-15"), ..PLAIN };
        assert_eq!(["0-23", "14-19", "16-21"].map(|allowed| count(intel, allowed)), [Some(8), Some(1), Some(6)]);
        let arm = Processor { capacities: &[414, 414, 414, 414, 870, 870, 870, 1024], ..PLAIN };
        assert_eq!(["0-7", "3-5", "0-2"].map(|allowed| count(arm, allowed)), [Some(4), Some(2), Some(3)]);
    }
}
