//! Text in, token ids out, and back: a model's tokenizer and chat template.

mod chat;
mod images;
mod mask;
mod render;
mod repair;
mod schema;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tools;

pub use chat::{Chat, Message, Role};
pub use render::Rendered;
pub use repair::Repairs;
use template::Template;
pub(crate) use tokenizer::folder::file::{BpeModel, File as TokenizerFile};
pub(crate) use tokenizer::{Kind, pre_names, spelled_byte};
use tokenizer::{Tokenizer, folder, gguf, tiktoken};
pub use tools::{AnswerGrammar, Conventions, Read, Reader, Syntax, Tool, ToolCall, ToolChoice};

use crate::{
    error::{Error, Result},
    image::Processor,
    source::{Metadata, Source},
};

const OVERRIDE: &str = "Give a template with --chat-template-file, or send a raw completion.";

/// A model's tokenizer and chat template.
pub struct Text {
    tokenizer: Tokenizer,
    template_source: Option<String>,
    /// Or why chats are impossible, which leaves raw completions alone.
    template: Result<Template, String>,
    processor: Option<Processor>,
}

impl Text {
    /// Reads the tokenizer and the template, which `template_override` replaces. The weights need not be there.
    pub fn load(source: &Source, template_override: Option<&str>) -> Result<Self> {
        if let Some(header) = source.gguf() {
            return Self::from_gguf(header, template_override);
        }
        let settings = folder::Settings::read(source.path())?;
        let own = template::find::in_folder(source.path(), &settings.tokenizer)?;
        let tokenizer = match tiktoken::read(source.path(), &settings, None)? {
            Some(header) => gguf::read(&header)?.0,
            None => folder::read(source.path(), &settings)?,
        };
        Self::new(tokenizer, &settings.variables(), own.as_deref(), template_override)
    }

    /// GGUF's settings for a folder's `tiktoken.model`, if that is its tokenizer, with `count` tokens.
    pub(crate) fn tiktoken(folder: &std::path::Path, count: usize) -> Result<Option<Metadata>> {
        tiktoken::read(folder, &folder::Settings::read(folder)?, Some(count))
    }

    pub(crate) fn from_gguf(header: &Metadata, template_override: Option<&str>) -> Result<Self> {
        let (tokenizer, variables) = gguf::read(header)?;
        Self::new(tokenizer, &variables, header.get("tokenizer.chat_template")?, template_override)
    }

    fn new(
        tokenizer: Tokenizer,
        variables: &[(String, String)],
        own: Option<&str>,
        given: Option<&str>,
    ) -> Result<Self> {
        let source = given.or(own.filter(|own| !own.trim().is_empty()));
        let template = match source.map(|source| Template::new(source, variables)) {
            Some(Ok(template)) => Ok(template),
            Some(Err(cause)) if given.is_some() => {
                return Err(Error::Template(format!(
                    "the given chat template is not valid Jinja: {cause}. Correct it."
                )));
            }
            Some(Err(cause)) => Err(format!("the model's chat template cannot be read: {cause}. {OVERRIDE}")),
            None => Err(format!("the model has no chat template, so it is probably a base model. {OVERRIDE}")),
        };
        Ok(Self { tokenizer, template_source: source.map(str::to_owned), template, processor: None })
    }

    /// The ids of `text`.
    ///
    /// `add_bos` puts BOS first if the model wants it and the text does not begin with it. `parse_special` reads the
    /// spelling of a control token as that token.
    pub fn encode(&self, text: &str, add_bos: bool, parse_special: bool) -> Vec<u32> {
        let mut ids = Vec::new();
        if parse_special {
            self.tokenizer.encode_with_controls(text, |run| run.into(), &mut ids);
        } else {
            self.tokenizer.encode_plain(text, &mut ids);
        }
        if add_bos { self.with_bos(ids) } else { ids }
    }

    /// The text of a whole sequence, without the space that encoding put before it. Invalid UTF-8 becomes U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.token_bytes(id)).copied().collect();
        String::from_utf8_lossy(bytes.strip_prefix(b" ").filter(|_| self.marks_first_word()).unwrap_or(&bytes)).into()
    }

    fn with_bos(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.bos().filter(|bos| self.adds_bos() && ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ids
    }

    /// What a token stands for, which may be part of a character; for a control token, its spelling. Empty for the
    /// ids beyond the tokenizer's with which some models pad their vocabulary.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.tokenizer.vocabulary.bytes(id)
    }

    /// Whether a token is structure, which an answer does not show.
    pub fn is_control(&self, id: u32) -> bool {
        self.tokenizer.vocabulary.kind(id) == Kind::Control
    }

    /// The control token with this spelling.
    pub fn control(&self, spelling: &str) -> Option<u32> {
        self.tokenizer
            .controls
            .find(spelling)
            .next()
            .filter(|found| found.0.len() == spelling.len())
            .map(|found| found.1)
    }

    /// How the model spells calls and reasoning.
    pub fn conventions(&self) -> Conventions {
        self.template.as_ref().map(|template| template.conventions).unwrap_or_default()
    }

    /// The token that an input to embed ends with.
    pub fn closing(&self) -> Option<u32> {
        self.tokenizer.roles.closing
    }

    /// Whether a token ends the model's turn.
    pub fn is_end(&self, id: u32) -> bool {
        self.ends().contains(&id)
    }

    /// Every token that ends the model's turn.
    pub fn ends(&self) -> &[u32] {
        &self.tokenizer.roles.ends
    }

    /// The token that begins a sequence.
    pub fn bos(&self) -> Option<u32> {
        self.tokenizer.roles.bos
    }

    /// The main token that ends a sequence.
    pub fn eos(&self) -> Option<u32> {
        self.tokenizer.roles.eos
    }

    /// Whether the model expects its input to begin with [`Self::bos`].
    pub fn adds_bos(&self) -> bool {
        self.tokenizer.roles.adds_bos
    }

    /// Whether a text's first word carries a space that is no part of the text, as in most SentencePiece models.
    pub fn marks_first_word(&self) -> bool {
        self.tokenizer.marks_first_word()
    }

    /// How many tokens there are.
    #[expect(clippy::len_without_is_empty, reason = "an empty vocabulary does not load")]
    pub fn len(&self) -> usize {
        self.tokenizer.vocabulary.len()
    }

    /// The Jinja source of the chat template in use.
    pub fn template_source(&self) -> Option<&str> {
        self.template_source.as_deref()
    }
}
