//! `--dump-tensors`: every node's output, in one safetensors file for each step.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use safetensors::tensor::{Dtype, TensorView};
use tallow::{Observer, OpRun};

#[derive(Default)]
struct State {
    folder: PathBuf,
    steps: usize,
    /// Names, shapes and little-endian values.
    tensors: Vec<(String, Vec<usize>, Vec<u8>)>,
    failure: Option<anyhow::Error>,
}

impl State {
    fn hear(&mut self, run: &OpRun) {
        if run.node == 0 {
            self.flush();
        }
        let (shape, bytes) =
            (vec![run.tokens, run.output.len() / run.tokens], run.output.iter().flat_map(|x| x.to_le_bytes()));
        self.tensors.push((format!("{:05}.{}", run.node, run.op), shape, bytes.collect()));
    }

    fn flush(&mut self) {
        let (tensors, path) =
            (std::mem::take(&mut self.tensors), self.folder.join(format!("step-{:05}.safetensors", self.steps)));
        if tensors.is_empty() || self.failure.is_some() {
            return;
        }
        let views =
            tensors.iter().map(|(name, shape, bytes)| Ok((name, TensorView::new(Dtype::F32, shape.clone(), bytes)?)));
        let written =
            views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize_to_file(views, None, &path));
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
        let mut observer = Observer::new(move |run| state.lock().unwrap_or_else(PoisonError::into_inner).hear(run));
        observer.tensors = true;
        observer
    }

    /// Writes the last step, and tells of the first that could not be written.
    pub fn finish(self) -> Result<()> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.flush();
        state.failure.take().map_or(Ok(()), Err)
    }
}
