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
    last_node: usize,
    /// The outputs of the current step.
    tensors: Vec<Tensor>,
    failure: Option<anyhow::Error>,
}

impl State {
    fn record_op(&mut self, run: &OpRun) {
        let tensor = Tensor {
            name: format!("{:05}.{}", run.node, run.op),
            shape: vec![run.tokens, run.output.len() / run.tokens],
            bytes: run.output.iter().flat_map(|x| x.to_le_bytes()).collect(),
        };
        self.add(run.node, tensor);
    }

    /// A file's nodes ascend, so that no name comes twice. A step begins with node 0, but a vision encoder that was
    /// interrupted goes on from any node.
    fn add(&mut self, node: usize, tensor: Tensor) {
        if node <= self.last_node {
            self.flush();
        }
        self.last_node = node;
        self.tensors.push(tensor);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_encoder_that_goes_on_after_a_step_begins_a_new_file() {
        let folder = tempfile::tempdir().unwrap();
        let mut state = State { folder: folder.path().to_owned(), ..State::default() };
        for node in [0, 1, 0, 1, 2, 3, 2, 3] {
            state.add(node, Tensor { name: node.to_string(), shape: vec![1], bytes: vec![0; 4] });
        }
        state.flush();
        assert!(state.failure.is_none());
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 3);
    }
}
