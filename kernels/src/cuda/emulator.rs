//! The process that runs kernels on the host. `kernels/cuda/host/emulator.cpp` gives the protocol.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use candle_core::{Result, bail};

use super::Launch;
use super::launch::Buffer;

/// A running emulator, which ends on drop.
pub struct Emulator(Child);

fn append_numbers<const N: usize>(message: &mut Vec<u8>, numbers: [usize; N]) {
    message.extend(numbers.iter().flat_map(|&number| (number as u64).to_le_bytes()));
}

impl Emulator {
    /// `command` runs what `kernels/cuda/host/build.sh` built.
    pub fn start(command: &mut Command) -> std::io::Result<Emulator> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map(Emulator)
    }

    pub(super) fn has_ended(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }

    pub(super) fn launch(&mut self, launch: &Launch) -> Result<()> {
        let Launch { kernel, grid: [x, y, z], threads, shared_bytes, ref arguments, ref buffers } = *launch;
        let written = || buffers.iter().filter(|buffer| buffer.is_written);
        // The emulator gets a copy of each buffer, and so would not notice.
        for Buffer { span, place, .. } in written() {
            if buffers.iter().any(|other| other.place != *place && other.span.overlaps(span)) {
                bail!("an output of {kernel} overlaps another of its buffers");
            }
        }

        let mut message = Vec::new();
        let struct_bytes = launch.argument_bytes();
        append_numbers(&mut message, [kernel.len(), x, y, z, threads, shared_bytes, struct_bytes, buffers.len()]);
        message.extend(kernel.as_bytes());
        message.extend(arguments);
        message.resize(message.len() + struct_bytes - arguments.len(), 0);
        for Buffer { span, place, is_written } in buffers {
            append_numbers(&mut message, [*place, span.address() as usize % 16, (*is_written).into(), span.size()]);
            span.read_emulated(|bytes| message.extend(bytes))?;
        }

        let answer = self.exchange(kernel, &message, 1 + written().map(|buffer| buffer.span.size()).sum::<usize>())?;
        let mut rest = &answer[1..];
        for Buffer { span, .. } in written() {
            span.write_emulated(rest.split_off(..span.size()).expect("the answer has them all"))?;
        }
        Ok(())
    }

    /// Fails if the emulator was told to refuse graphs.
    pub(super) fn capture(&mut self) -> Result<()> {
        let mut message = Vec::new();
        append_numbers(&mut message, [0; 8]);
        if self.exchange("a capture", &message, 1)? != [1] {
            bail!("the emulator refuses it");
        }
        Ok(())
    }

    fn exchange(&mut self, what: &str, message: &[u8], answer_len: usize) -> Result<Vec<u8>> {
        let (Some(to), Some(from)) = (&mut self.0.stdin, &mut self.0.stdout) else { bail!("the emulator has ended") };
        let mut answer = vec![0; answer_len];
        if to.write_all(message).and_then(|()| from.read_exact(&mut answer)).is_err() {
            bail!("the emulator ended in {what}: {}", self.0.wait()?);
        }
        Ok(answer)
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
