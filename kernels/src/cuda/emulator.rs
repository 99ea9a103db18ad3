//! The process that runs kernels on the host. `kernels/cuda/host/emulator.cpp` gives the protocol.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use candle_core::{CpuStorage, Layout, Result, Storage, bail};

use super::Launch;

/// A running emulator, which ends on drop.
pub struct Emulator(Child);

impl Emulator {
    /// `command` runs what `kernels/cuda/host/build.sh` built.
    pub fn start(command: &mut Command) -> std::io::Result<Emulator> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map(Emulator)
    }

    pub(super) fn has_ended(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }

    /// Runs a kernel that writes `out`, and returns what it left in its first input.
    pub(super) fn launch(&mut self, launch: &Launch, out: &mut CpuStorage, layout: &Layout) -> Result<Vec<u8>> {
        let range = |layout: &Layout| layout.start_offset()..layout.start_offset() + layout.shape().elem_count();
        let out: &mut [u8] = match out {
            CpuStorage::F32(values) => bytemuck::cast_slice_mut(&mut values[range(layout)]),
            CpuStorage::F16(values) => bytemuck::cast_slice_mut(&mut values[range(layout)]),
            _ => bail!("{} cannot write this type", launch.kernel),
        };
        let Launch { kernel, grid: [x, y, z], threads, shared_bytes, inputs, numbers } = *launch;
        let head = [kernel.len(), x, y, z, threads, shared_bytes, 1 + inputs.len(), size_of_val(numbers)];
        let mut message =
            [bytemuck::cast_slice(&head.map(|number| number as u64)), kernel.as_bytes(), bytemuck::cast_slice(numbers)]
                .concat();
        let mut add = |bytes: &[u8]| {
            message.extend((bytes.len() as u64).to_le_bytes());
            message.extend(bytes);
        };
        add(out);
        for (storage, layout) in inputs.iter().map(|input| input.storage_and_layout()) {
            add(match &*storage {
                Storage::Cpu(CpuStorage::F32(values)) => bytemuck::cast_slice(&values[range(layout)]),
                Storage::Cpu(CpuStorage::F16(values)) => bytemuck::cast_slice(&values[range(layout)]),
                Storage::Cpu(CpuStorage::U32(values)) => bytemuck::cast_slice(&values[range(layout)]),
                _ => bail!("{kernel} cannot read this type"),
            });
        }
        let (Some(to), Some(from)) = (&mut self.0.stdin, &mut self.0.stdout) else { bail!("the emulator has ended") };
        let mut first = vec![0; inputs[0].elem_count() * inputs[0].dtype().size_in_bytes()];
        let sent = to.write_all(&message);
        let received = sent.and_then(|()| from.read_exact(out)).and_then(|()| from.read_exact(&mut first));
        if received.is_err() {
            bail!("the emulator ended in {kernel}: {}", self.0.wait()?);
        }
        Ok(first)
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
