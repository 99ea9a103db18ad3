//! Reads a draft model, and checks that it can draft for the main one.

use tallow_models::Definition;
use tallow_models::graph::Pool;
use tallow_models::source::Source;
use tallow_models::text::Text;

use crate::{Error, Options, Quant, Result};

pub(crate) struct DraftModel {
    pub source: Source,
    pub definition: Definition,
}

impl DraftModel {
    pub fn read(main: &Definition, source: Source, quant: Option<Quant>, options: &Options) -> Result<DraftModel> {
        let definition = Definition::read(&source, quant)?;
        let draft = DraftModel { source, definition };

        // It shares the main model's rings and states, so it may need no more of those than the main model has.
        let needs_longer_ring = sliding_window(&draft.definition) > sliding_window(main);
        let needs_recurrent_state = is_recurrent(&draft.definition) && !is_recurrent(main);
        if needs_longer_ring || needs_recurrent_state || draft.definition.embedding.is_some() {
            return Err(draft.incompatible(main, "other kinds of layer"));
        }
        // It runs at every position that the main model does, and a request may ask for the whole trained window.
        let longest = main.trained_window.max(options.window.unwrap_or(0));
        if draft.definition.text.graph.learns_positions() && draft.definition.trained_window < longest {
            let positions = format!("only {} positions, and {longest} are needed", draft.definition.trained_window);
            return Err(draft.incompatible(main, &positions));
        }
        Ok(draft)
    }

    /// Requires 99% of the main model's tokens to be the same in the draft model. That lets through the models of one
    /// family, which differ in a few control tokens at most.
    pub fn check_vocabulary(&self, main: &Definition, main_text: &Text) -> Result<()> {
        let draft_text = Text::load(&self.source, None)?;
        let is_same = |&id: &u32| draft_text.token_bytes(id) == main_text.token_bytes(id);
        let same = (0..main_text.len() as u32).filter(is_same).count();
        if same * 100 < main_text.len() * 99 {
            return Err(self.incompatible(main, "another vocabulary"));
        }
        Ok(())
    }

    fn incompatible(&self, main: &Definition, what: &str) -> Error {
        Error::Invalid(format!(
            "{} cannot draft for {}: it has {what}. Use a smaller model of the same family.",
            self.definition.name, main.name
        ))
    }
}

/// None if no layer has a sliding window, which compares as less than any length.
fn sliding_window(definition: &Definition) -> Option<usize> {
    definition.text.graph.cache.pools[Pool::Sliding as usize].as_ref()?.sliding_window
}

fn is_recurrent(definition: &Definition) -> bool {
    definition.text.graph.cache.state_len > 0
}
