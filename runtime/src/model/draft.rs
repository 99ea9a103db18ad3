//! Reads a draft model, and checks that it can draft for the main one.

use tallow_models::Definition;
use tallow_models::graph::Pool;
use tallow_models::source::Source;
use tallow_models::text::Text;

use crate::{Error, Options, Result, Speculation};

pub(crate) struct DraftModel {
    pub source: Source,
    pub definition: Definition,
}

impl DraftModel {
    /// None unless the options name one.
    pub fn read(main: &Definition, options: &Options) -> Result<Option<DraftModel>> {
        let (Speculation::Model(name), None) = (&options.speculation, main.embedding) else { return Ok(None) };
        let location = super::find(name, options)?;
        let source = Source::open(&location.path)?;
        let draft = DraftModel { definition: Definition::read(&source, location.quant)?, source };
        // It shares the main model's rings and states, so it may need no more of those.
        let [own, other] = [&draft.definition, main].map(|definition| {
            let cache = &definition.text.graph.cache;
            (cache.pools[Pool::Sliding as usize].as_ref().and_then(|layers| layers.sliding_window), cache.state_len > 0)
        });
        if own.0 > other.0 || own.1 && !other.1 || draft.definition.embedding.is_some() {
            return Err(draft.unfit(main, "other kinds of layer"));
        }
        // It runs at every position that the main model does, and a request may ask for the whole trained window.
        let longest = main.trained_window.max(options.window.unwrap_or(0));
        if draft.definition.text.graph.learns_positions() && draft.definition.trained_window < longest {
            let positions = format!("only {} positions, and {longest} are needed", draft.definition.trained_window);
            return Err(draft.unfit(main, &positions));
        }
        Ok(Some(draft))
    }

    /// The models of a family differ in a few control tokens at most.
    pub fn check_tokens(&self, main: &Definition, text: &Text) -> Result<()> {
        let own = Text::load(&self.source, None)?;
        let same = (0..text.len() as u32).filter(|&id| own.token_bytes(id) == text.token_bytes(id)).count();
        if same * 100 >= text.len() * 99 { Ok(()) } else { Err(self.unfit(main, "another vocabulary")) }
    }

    fn unfit(&self, main: &Definition, what: &str) -> Error {
        let (own, main) = (&self.definition.name, &main.name);
        Error::Invalid(format!("{own} cannot draft for {main}: it has {what}. Use a smaller model of the same family."))
    }
}
