//! Text in, token ids out, and back: a model's tokenizer and chat template.
//!
//! | Module | Its job |
//! |---|---|
//! | `tokenizer` | From text to token ids, as a GGUF header or a transformers folder describes it |
//! | `chat`, `render` | A conversation, and the steps from it to a prompt |
//! | `template` | Running a Jinja chat template as transformers does, or a Go template as Ollama does |
//! | `infill` | The prompt of fill-in-the-middle |
//! | `mask`, `repair`, `images` | Control tokens in messages, roles that a template refuses, and image markers |
//! | `tools` | Tool-call formats: parsing a model's output, and the grammars that constrain it |
//! | `schema` | The values that a JSON schema admits, for those grammars |

mod chat;
mod images;
mod infill;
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
pub use infill::{EditorContext, Infill, Snippet};
pub use render::Rendered;
pub use repair::Repairs;
pub use template::GoTemplate;
use template::Template;
pub use template::builtin::{built_in_template, built_in_template_names};
pub(crate) use tokenizer::folder::file::{BpeModel, File as TokenizerFile, stages as tokenizer_stages};
use tokenizer::tekken::Tekken;
pub(crate) use tokenizer::{Kind, pre_names, spelled_byte};
use tokenizer::{TokenVariable, Tokenizer, folder, gguf, tiktoken};
pub use tools::{
    AnswerGrammar, CallFormat, Conventions, Coverage, Ending, FORMATS, Read, Reader, Tool, ToolCall, ToolChoice,
};

use crate::{
    error::{Error, Result},
    image::Processor,
    source::{Metadata, Source},
};

/// The advice that ends an error about the model's own chat template.
const TEMPLATE_WAY_OUT: &str = "Give a template with --chat-template-file, or send a raw completion.";

/// A model's tokenizer and chat template.
pub struct Text {
    tokenizer: Tokenizer,
    template_source: Option<String>,
    /// The error says why the model cannot chat. It is reported only for a chat, so raw completions still work.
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
        let model_template = template::find::in_folder(source.path(), &settings.tokenizer)?;
        if let Some(tekken) = Tekken::read(source.path())? {
            let gguf::GgufTokenizer { tokenizer, variables } = tekken.tokenizer()?;
            return Self::new(tokenizer, &variables, model_template.or(tekken.template).as_deref(), template_override);
        }
        let tokenizer = match tiktoken::read(source.path(), &settings, None)? {
            Some(header) => gguf::read(&header)?.tokenizer,
            None => folder::read(source.path(), &settings)?,
        };
        Self::new(tokenizer, &settings.variables(), model_template.as_deref(), template_override)
    }

    /// If a folder's tokenizer is a `tekken.json` or a `tiktoken.model`, the GGUF metadata for it. The model has `count`
    /// tokens.
    pub(crate) fn ranked_vocabulary(folder: &std::path::Path, count: usize) -> Result<Option<Metadata>> {
        if let Some(tekken) = Tekken::read(folder)? {
            return Ok(Some(tekken.header));
        }
        tiktoken::read(folder, &folder::Settings::read(folder)?, Some(count))
    }

    pub(crate) fn from_gguf(header: &Metadata, template_override: Option<&str>) -> Result<Self> {
        let gguf::GgufTokenizer { tokenizer, variables } = gguf::read(header)?;
        Self::new(tokenizer, &variables, header.get("tokenizer.chat_template")?, template_override)
    }

    fn new(
        tokenizer: Tokenizer,
        variables: &[TokenVariable],
        model_template: Option<&str>,
        template_override: Option<&str>,
    ) -> Result<Self> {
        let source = template_override.or(model_template.filter(|source| !source.trim().is_empty()));
        let template = match source.map(|source| Template::new(source, variables)) {
            Some(Ok(template)) => Ok(template),
            Some(Err(cause)) if template_override.is_some() => {
                return Err(Error::Template(format!(
                    "the given chat template is not valid Jinja: {cause}. Correct it."
                )));
            }
            Some(Err(cause)) => Err(format!("the model's chat template cannot be read: {cause}. {TEMPLATE_WAY_OUT}")),
            None => Err(format!("the model has no chat template, so it is probably a base model. {TEMPLATE_WAY_OUT}")),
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
        let text = match bytes.strip_prefix(b" ") {
            Some(rest) if self.marks_first_word() => rest,
            _ => &bytes,
        };
        String::from_utf8_lossy(text).into()
    }

    fn with_bos(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.bos()
            && self.adds_bos()
            && ids.first() != Some(&bos)
        {
            ids.insert(0, bos);
        }
        ids
    }

    /// The bytes that a token decodes to, which may be part of a character. A control token gives its spelling. Some
    /// models pad their vocabulary with ids beyond the tokenizer's, and those give no bytes.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.tokenizer.vocabulary.bytes(id)
    }

    /// Whether a token is a control token, such as `<|im_end|>`, which is left out of generated text.
    pub fn is_control(&self, id: u32) -> bool {
        self.tokenizer.vocabulary.kind(id) == Kind::Control
    }

    /// The control token with this spelling.
    pub fn control(&self, spelling: &str) -> Option<u32> {
        let found = self.tokenizer.control_tokens.find(spelling).next()?;
        (found.range.len() == spelling.len()).then_some(found.id)
    }

    /// The model's formats for tool calls and reasoning.
    pub fn conventions(&self) -> Conventions {
        self.template.as_ref().map(|template| template.conventions).unwrap_or_default()
    }

    /// Like [`Text::conventions`], for a chat that may have a template of its own.
    pub fn conventions_in(&self, chat: &Chat) -> Conventions {
        let Some(Ok(template)) = chat.go_template.as_deref().map(GoTemplate::parse) else { return self.conventions() };
        self.conventions_with(&template)
    }

    fn conventions_with(&self, template: &GoTemplate) -> Conventions {
        let own = template.conventions();
        // A model reasons in its own way, whether or not this template knows of it.
        Conventions { thought: own.thought.or(self.conventions().thought), ..own }
    }

    /// Whether chats should use the model's own template rather than this one, by Ollama's rule.
    pub fn prefers_own_template_to(&self, go: &GoTemplate) -> bool {
        self.template.is_ok() && self.template_source().is_some_and(|jinja| go.yields_to(jinja))
    }

    /// The token that is appended to the input of an embedding model: EOS, or SEP in BERT.
    pub fn closing(&self) -> Option<u32> {
        self.tokenizer.special_tokens.closing
    }

    /// Whether a token ends the model's turn.
    pub fn is_end(&self, id: u32) -> bool {
        self.ends().contains(&id)
    }

    /// Every token that ends the model's turn.
    pub fn ends(&self) -> &[u32] {
        &self.tokenizer.special_tokens.ends
    }

    /// The token that begins a sequence.
    pub fn bos(&self) -> Option<u32> {
        self.tokenizer.special_tokens.bos
    }

    /// The main token that ends a sequence.
    pub fn eos(&self) -> Option<u32> {
        self.tokenizer.special_tokens.eos
    }

    /// Whether the model expects its input to begin with [`Self::bos`].
    pub fn adds_bos(&self) -> bool {
        self.tokenizer.special_tokens.adds_bos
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
