//! Asking macOS and Windows how many performance cores there are. Linux tells it in files, which need no `unsafe`.

/// The physical cores of the fastest kind. It is None if the system does not tell.
#[cfg(target_os = "macos")]
pub fn performance_cores() -> Option<usize> {
    let mut cores: libc::c_int = 0;
    let mut size = size_of_val(&cores);
    let name = c"hw.perflevel0.physicalcpu";
    // SAFETY: it writes at most `size` bytes to `cores`, and sets nothing.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), (&raw mut cores).cast(), &mut size, std::ptr::null_mut(), 0) };
    usize::try_from(cores).ok().filter(|&cores| status == 0 && cores > 0)
}

/// The physical cores of the fastest kind. It is None if the system does not tell.
#[cfg(windows)]
pub fn performance_cores() -> Option<usize> {
    use std::collections::HashSet;

    use windows_sys::Win32::System::SystemInformation::{GetSystemCpuSetInformation, SYSTEM_CPU_SET_INFORMATION};

    const MAX_CPUS: usize = 2048;
    let mut entries = vec![SYSTEM_CPU_SET_INFORMATION::default(); MAX_CPUS];
    let room = size_of_val(&entries[..]) as u32;
    let mut written = 0;
    // SAFETY: it writes at most `room` bytes to `entries`.
    let status =
        unsafe { GetSystemCpuSetInformation(entries.as_mut_ptr(), room, &mut written, std::ptr::null_mut(), 0) };
    let entry_size = size_of::<SYSTEM_CPU_SET_INFORMATION>();
    // A later Windows may have longer entries.
    if status == 0 || entries[0].Size as usize != entry_size {
        return None;
    }
    entries.truncate(written as usize / entry_size);
    // SAFETY: the union has only this member, which is plain integers.
    let cpus = Vec::from_iter(entries.iter().map(|entry| unsafe { entry.Anonymous.CpuSet }));
    // Despite its name, the class is higher for a faster core.
    let fastest = cpus.iter().map(|cpu| cpu.EfficiencyClass).max()?;
    let fast_cpus = cpus.iter().filter(|cpu| cpu.EfficiencyClass == fastest);
    Some(HashSet::<_>::from_iter(fast_cpus.map(|cpu| (cpu.Group, cpu.CoreIndex))).len())
}

/// This system is not asked.
#[cfg(not(any(target_os = "macos", windows)))]
pub fn performance_cores() -> Option<usize> {
    None
}
