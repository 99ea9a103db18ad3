//! `--dump-tensors`: every node's output, in one safetensors file for each step.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use safetensors::tensor::{Dtype, TensorView};
use tallow::{Observer, OpRun};

struct Tensor {
    name: String,
    shape: Vec<usize>,
    /// Little-endian `f32` values.
    bytes: Vec<u8>,
}

fn write_safetensors(tensors: &[Tensor], path: &Path) -> Result<(), safetensors::SafeTensorError> {
    let mut views = Vec::new();
    for Tensor { name, shape, bytes } in tensors {
        views.push((name, TensorView::new(Dtype::F32, shape.clone(), bytes)?));
    }
    safetensors::serialize_to_file(views, None, path)
}

#[derive(Default)]
struct State {
    folder: PathBuf,
    steps: usize,
    /// The outputs of the current step.
    tensors: Vec<Tensor>,
    failure: Option<anyhow::Error>,
}

impl State {
    fn record_op(&mut self, run: &OpRun) {
        // Node 0 begins a new step.
        if run.node == 0 {
            self.flush();
        }
        self.tensors.push(Tensor {
            name: format!("{:05}.{}", run.node, run.op),
            shape: vec![run.tokens, run.output.len() / run.tokens],
            bytes: run.output.iter().flat_map(|x| x.to_le_bytes()).collect(),
        });
    }

    fn flush(&mut self) {
        let tensors = std::mem::take(&mut self.tensors);
        if tensors.is_empty() || self.failure.is_some() {
            return;
        }
        let path = self.folder.join(format!("step-{:05}.safetensors", self.steps));
        let written = write_safetensors(&tensors, &path);
        self.failure = written.with_context(|| format!("cannot write {}", path.display())).err();
        self.steps += 1;
    }
}

pub struct Dump(Arc<Mutex<State>>);

impl Dump {
    pub fn new(folder: &Path) -> Result<Dump> {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot dump tensors in {}", folder.display()))?;
        Ok(Dump(Arc::new(Mutex::new(State { folder: folder.to_owned(), ..State::default() }))))
    }

    pub fn observer(&self) -> Observer {
        let state = Arc::clone(&self.0);
        let mut observer =
            Observer::new(move |run| state.lock().unwrap_or_else(PoisonError::into_inner).record_op(run));
        observer.tensors = true;
        observer
    }

    /// Writes the last step. Returns the error of the first step that could not be written, if there is one.
    pub fn finish(self) -> Result<()> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.flush();
        state.failure.take().map_or(Ok(()), Err)
    }
}
