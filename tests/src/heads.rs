//! Heads for multi-token prediction on the tiny models, remade from the recipes that `tests/oracles/mtp.py` writes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::Deserialize;
use serde_json::Value;
use tallow::{Model, Observer, Options, Quant, Speculation, Summary};
use tempfile::TempDir;

use crate::fixtures::{self, Recipe};
use crate::library::{VOCABULARY, answer, request};

/// The tiny models that have a head.
pub const NAMES: [&str; 3] = ["qwen35", "qwen35-moe", "gemma4"];

#[derive(Deserialize)]
struct HeadRecipe {
    /// That of a head which is published apart from its model.
    config: Option<Value>,
    shapes: BTreeMap<String, Vec<usize>>,
    /// The one token of the answer.
    repeated: u32,
    /// By the answer's position and then by guess, the logit of every `stride`th token.
    logits: Vec<Vec<Vec<f32>>>,
    stride: usize,
}

/// A tiny model with its head. A test may change both before writing them out.
pub struct WithHead {
    /// It has the head's tensors too, unless the head is apart.
    pub model: Recipe,
    /// The head, if it is published apart.
    pub drafter: Option<Recipe>,
    head: HeadRecipe,
}

/// The folders of a [`WithHead`], which last as long as this does.
pub struct Written {
    /// The model's.
    pub model: PathBuf,
    /// The head's, if it is apart.
    pub drafter: Option<PathBuf>,
    _parent: TempDir,
}

impl Written {
    /// Has a model draft with this head alone, in 32-bit floats.
    pub fn apply(&self, options: &mut Options) {
        let named = |drafter: &Path| Speculation::Model(drafter.to_str().unwrap().into());
        options.speculation = self.drafter.as_deref().map_or(Speculation::Mtp, named);
        options.quant = Some(Quant::F32);
    }
}

/// The head's logits in each draft of an answer, by guess.
pub type Drafts = Vec<Vec<Vec<f32>>>;

/// Collects the logits of a head as it runs.
#[derive(Clone, Default)]
pub struct HeadWatcher(Arc<Mutex<Vec<Output>>>);

/// The rows of an op that are as long as the vocabulary.
struct Output {
    node: usize,
    rows: Vec<f32>,
}

impl HeadWatcher {
    /// Watches the model that is loaded with these options. Its drafts have up to three guesses.
    pub fn attach(&self, options: &mut Options) {
        let outputs = self.0.clone();
        let mut observer = Observer::new(move |run| {
            if run.op == "matmul" && run.output.len() == run.tokens * VOCABULARY {
                outputs.lock().unwrap().push(Output { node: run.node, rows: run.output.to_vec() });
            }
        });
        observer.tensors = true;
        options.observer = Some(observer);
        options.draft_max = 3;
    }

    /// What the head has given since the last call. Its node is the graph's last, and the model's logits end a draft.
    fn take(&self) -> Drafts {
        let outputs = std::mem::take(&mut *self.0.lock().unwrap());
        let head = outputs.iter().map(|output| output.node).max().unwrap();
        let drafts = outputs.split(|output| output.node != head).filter(|draft| !draft.is_empty());
        drafts.map(|draft| draft.iter().map(|guess| guess.rows.clone()).collect()).collect()
    }
}

impl WithHead {
    /// One of [`NAMES`].
    pub fn of(name: &str) -> WithHead {
        let head: HeadRecipe = fixtures::read(&format!("heads/{name}.json"));
        let mut model = Recipe::of(name);
        let mut drafter = None;
        if let Some(config) = &head.config {
            let own = drafter.insert(Recipe::of(name));
            own.config = config.clone();
            own.shapes = head.shapes.clone();
        } else {
            model.shapes.extend(head.shapes.clone());
        }
        WithHead { model, drafter, head }
    }

    /// Writes the folders `model` and, if the head is apart, `drafter`.
    pub fn write(&self) -> Written {
        let parent = TempDir::new().unwrap();
        let write = |recipe: &Recipe, name: &str| {
            let folder = parent.path().join(name);
            std::fs::create_dir(&folder).unwrap();
            recipe.write(&folder, 1);
            folder
        };
        let model = write(&self.model, "model");
        Written { model, drafter: self.drafter.as_ref().map(|drafter| write(drafter, "drafter")), _parent: parent }
    }

    /// Runs the oracle's case. A bias makes every guess right, and does not reach the logits that are watched.
    pub fn drafts(&self, model: &Model, watcher: &HeadWatcher) -> (Drafts, Summary) {
        let mut request = request(&self.model.case.prompt, self.head.logits.len());
        request.sampling.logit_bias = vec![(self.head.repeated, 1000.0)];
        let (_, summary) = answer(model, request);
        assert!(summary.drafted_tokens > 0 && summary.accepted_tokens == summary.drafted_tokens);
        (watcher.take(), summary)
    }

    /// The largest distance of those drafts' logits from the oracle's.
    pub fn distance(&self, drafts: &Drafts) -> f32 {
        assert!(drafts.iter().any(|draft| draft.len() > 1), "no guess took the head's own hidden state");
        let mut position = 0;
        let mut distances = Vec::new();
        for draft in drafts {
            for (logits, expected) in draft.iter().zip(&self.head.logits[position]) {
                distances.extend(logits.iter().step_by(self.head.stride).zip(expected).map(|(a, b)| (a - b).abs()));
            }
            position += draft.len() + 1;
        }
        distances.into_iter().max_by(f32::total_cmp).unwrap()
    }
}
