//! A model's head for multi-token prediction, from its own files or from others.
//!
//! A head changes no answer. So the model's own graph stays as it is, for its fingerprint and its saved slots, and a
//! second graph has the head too.

use super::{Definition, Network, Settings};
use crate::Quant;
use crate::arch::heads;
use crate::blocks::{BuildRecord, Builder, HEAD_PREFIX, Target};
use crate::error::{Error, Result};
use crate::graph::{Graph, ValueId};
use crate::source::{Source, Tensors};

/// An MTP head, built for one model.
#[derive(Debug)]
pub struct HeadNetwork {
    /// The model's graph, with the head.
    pub(crate) graph: Graph,
    /// The head's own settings and tensors.
    pub(crate) record: BuildRecord,
}

/// The settings and tensors of files that may have a head.
pub(crate) struct HeadFiles<'a> {
    settings: Settings<'a>,
    tensors: Tensors,
}

impl HeadFiles<'_> {
    pub fn read(source: &Source) -> Result<HeadFiles<'_>> {
        let (tensors, _) = source.tensors()?.normalized()?.split_text_and_vision();
        Ok(HeadFiles { settings: Settings::read(source)?, tensors })
    }

    pub fn is_head_alone(&self) -> Result<bool> {
        Ok(heads::is_head_alone(self.settings.config()?, &self.tensors))
    }

    /// Builds the head, and adds its tensors to `all_tensors` under the names that its graph has for them.
    fn build(self, target: Target, quant: Option<Quant>, all_tensors: &mut Tensors) -> Result<HeadNetwork> {
        let config = self.settings.config()?;
        let quant = quant.or((!config.is_gguf).then_some(Quant::Q8_0));
        let tensors = self.tensors.renamed(heads::tensor_name);
        let mut record = BuildRecord::default();
        let graph =
            heads::build(Builder::new(config, self.settings.source.path(), &tensors, quant, &mut record), target)?;
        all_tensors.extend(tensors.renamed(|name| format!("{HEAD_PREFIX}{name}")));
        Ok(HeadNetwork { graph, record })
    }

    /// Gemma 4's drafter with no model to draft for. It can be converted, but not run.
    pub fn build_alone(self, quant: Quant) -> Result<Network> {
        let config = self.settings.config()?;
        if !heads::is_gemma4_drafter(config) {
            let path = self.settings.source.path();
            return Err(Error::unsupported(
                path,
                "a head with no model, in a conversion",
                "Convert it with its model.",
            ));
        }
        let unused = &mut BuildRecord::default();
        let graph =
            &heads::stand_in_model(Builder::new(config, self.settings.source.path(), &self.tensors, None, unused))?;
        let target = Target { name: "its model", graph, hidden: ValueId(0) };
        let mut tensors = Tensors::default();
        let HeadNetwork { graph, record } = self.build(target, Some(quant), &mut tensors)?;
        Ok(Network::new(graph, tensors, record))
    }
}

impl Definition {
    /// Whether these files are an MTP head, and no model.
    pub fn is_head(source: &Source) -> Result<bool> {
        HeadFiles::read(source)?.is_head_alone()
    }

    /// Adds the MTP head in `source`, which may be the model's own files. It does nothing if they have none. `quant` is as
    /// for [`Definition::read`].
    pub fn add_head(&mut self, source: &Source, quant: Option<Quant>) -> Result<()> {
        let files = HeadFiles::read(source)?;
        if !heads::has_head(files.settings.config()?, &files.tensors) {
            return Ok(());
        }
        let Some(hidden) = self.text.graph.hidden else {
            let path = source.path().display();
            return Err(Error::Unsupported(format!(
                "{path} cannot draft for {}, which is of another family.",
                self.name
            )));
        };
        let target = Target { name: &self.name, graph: &self.text.graph, hidden };
        self.head = Some(files.build(target, quant, &mut self.text.tensors)?);
        Ok(())
    }

    /// Has the model run without its head.
    pub fn take_head(&mut self) -> Option<HeadNetwork> {
        self.head.take()
    }

    /// Undoes [`Definition::take_head`].
    pub fn put_back_head(&mut self, head: HeadNetwork) {
        self.head = Some(head);
    }

    /// The graph to run: that of [`Definition::text`], with the head if there is one. That network reads all its weights.
    pub fn running_graph(&self) -> &Graph {
        self.head.as_ref().map_or(&self.text.graph, |head| &head.graph)
    }
}
