//! Tiny random embedders and rerankers, remade from the recipes that `tests/oracles/retrieval_models.py` writes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Dtype, TensorView};
use serde::Deserialize;
use serde_json::Value;
use tallow::{Inputs, Model};
use tempfile::TempDir;

use crate::fixtures::{self, Recipe};

/// A cosine may be this far from 1, and a score ten times as far from the expected one.
const TOLERANCE: f32 = 1e-4;

#[derive(Deserialize)]
struct Fixture {
    #[serde(flatten)]
    recipe: Recipe,
    /// Its JSON files besides `config.json`, by their paths.
    files: BTreeMap<String, Value>,
    outputs: Vec<Vec<f32>>,
}

/// One of those models, in a folder that lasts as long as this does.
pub struct Retriever {
    /// The folder, which has the model's name.
    pub folder: PathBuf,
    /// The vector of each text, or its score as a vector of one, as sentence-transformers computed it.
    pub outputs: Vec<Vec<f32>>,
    _parent: TempDir,
}

impl Retriever {
    /// Every one that has a recipe.
    pub fn all() -> impl Iterator<Item = Retriever> {
        fixtures::recipes_in("retrieval").into_iter().map(|name| Retriever::named(&name))
    }

    /// Writes one out.
    pub fn named(name: &str) -> Retriever {
        let Fixture { recipe, files, outputs } = fixtures::read(&format!("retrieval/{name}.json"));
        let parent = TempDir::new().unwrap();
        let folder = parent.path().join(name);
        fs::create_dir(&folder).unwrap();
        recipe.write(&folder, 1);
        for (path, settings) in files {
            let file = folder.join(&path);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, settings.to_string()).unwrap();
            if let (Some(rows), Some(cols)) = (settings["out_features"].as_u64(), settings["in_features"].as_u64()) {
                write_dense_module(&file.with_file_name("model.safetensors"), &path, [rows as usize, cols as usize]);
            }
        }
        Retriever { folder, outputs, _parent: parent }
    }

    /// The texts that `outputs` are of, with the query if it ranks.
    pub fn inputs(&self) -> Inputs {
        inputs(self.outputs[0].len() == 1)
    }

    /// Asserts that `model`, which is some form of this one, computes the same.
    #[track_caller]
    pub fn assert_matches(&self, model: &Model) {
        let distance = distance(&embed(model, self.inputs()), &self.outputs);
        assert!(distance < TOLERANCE, "{:?} on {} is {distance} away", self.folder, model.plan().device);
    }
}

fn write_dense_module(file: &Path, seed: &str, shape: [usize; 2]) {
    let values = fixtures::weight(seed, &shape);
    let view = TensorView::new(Dtype::F32, shape.into(), bytemuck::cast_slice(&values)).unwrap();
    fs::write(file, safetensors::serialize([("linear.weight", view)], None).unwrap()).unwrap();
}

/// The texts of `embeddings.json`, of which the last must be cut.
pub fn inputs(with_query: bool) -> Inputs {
    #[derive(Deserialize)]
    struct File {
        query: String,
        texts: Vec<String>,
    }
    let File { query, texts } = fixtures::read("embeddings.json");
    let mut inputs = Inputs::new(texts);
    inputs.truncate = true;
    inputs.query = with_query.then_some(query);
    inputs
}

/// The vector of each input.
pub fn embed(model: &Model, inputs: Inputs) -> Vec<Vec<f32>> {
    model.embed(inputs).unwrap().map(Result::unwrap).collect()
}

/// The most by which a cosine differs from 1, or a tenth of the most by which scores differ. `ours` must be normalized.
pub fn distance(ours: &[Vec<f32>], theirs: &[Vec<f32>]) -> f32 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    assert!(ours.len() == theirs.len() && ours[0].len() == theirs[0].len());
    let distances = ours.iter().zip(theirs).map(|(ours, theirs)| match ours[..] {
        [score] => (score - theirs[0]).abs() / 10.0,
        _ => (dot(ours, theirs) / dot(theirs, theirs).sqrt() - 1.0).abs(),
    });
    // Unlike `f32::max`, this lets a NaN win.
    distances.max_by(f32::total_cmp).unwrap()
}
