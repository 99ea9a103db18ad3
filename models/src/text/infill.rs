//! Fill-in-the-middle: the prompt that asks a code model for the text between a prefix and a suffix.
//!
//! ```text
//! <repository> myproject \n  <file> name \n text ...  <file> filename \n  <prefix> prefix <suffix> suffix <middle>
//! '------------------------- only with an editor's context -----------'
//! ```

use super::mask::Mask;
use super::template::GoTemplate;
use super::tokenizer::InfillTokens;
use super::{Text, render};
use crate::error::{Error, Result};

/// A gap in a text.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Infill {
    /// The text before the gap.
    pub prefix: String,
    /// The text after it.
    pub suffix: String,
    /// With this, the prompt is the one that llama-server's `/infill` builds.
    #[doc(hidden)]
    pub editor: Option<EditorContext>,
    /// A template in Go's syntax, to use in place of the Modelfile's.
    #[doc(hidden)]
    pub go_template: Option<String>,
}

impl Infill {
    /// The gap between these two texts.
    pub fn new(prefix: impl Into<String>, suffix: impl Into<String>) -> Infill {
        Infill { prefix: prefix.into(), suffix: suffix.into(), ..Infill::default() }
    }
}

/// What an editor sends besides the prefix and the suffix.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EditorContext {
    /// The start of the current line. It follows the prefix, and is never cut.
    pub line_start: String,
    /// Pieces of other files.
    pub snippets: Vec<Snippet>,
    /// The tokens that prefix and suffix share, three to one. The snippets get what that leaves of the window.
    pub near_tokens: usize,
    /// Further tokens of the window that the snippets leave free. llama-server takes twice its `-n`, even if that is -1.
    pub reserved_tokens: isize,
    /// Whatever those say, the snippets leave this many tokens for the answer.
    pub answer_tokens: usize,
    /// Whether the suffix comes before the prefix.
    pub suffix_first: bool,
}

/// A piece of another file.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Snippet {
    pub filename: String,
    pub text: String,
}

/// The three tokens without which there is no infill.
struct Markers {
    prefix: u32,
    suffix: u32,
    middle: u32,
}

impl Text {
    fn markers(&self) -> Option<Markers> {
        let InfillTokens { prefix, suffix, middle, .. } = self.tokenizer.special_tokens.infill;
        Some(Markers { prefix: prefix?, suffix: suffix?, middle: middle? })
    }

    /// Whether the vocabulary has the tokens for fill-in-the-middle.
    pub fn can_infill(&self) -> bool {
        self.markers().is_some()
    }

    /// The tokens with which a model goes on to another file, and so ends an infill.
    pub fn infill_ends(&self) -> impl Iterator<Item = u32> {
        let InfillTokens { padding, repository, file, .. } = self.tokenizer.special_tokens.infill;
        [padding, repository, file].into_iter().flatten()
    }

    /// The prompt for a gap. A Go template with a `.Suffix` decides the form of one without an editor's context.
    pub fn encode_infill(&self, infill: &Infill, go_template: Option<&str>, window: usize) -> Result<Vec<u32>> {
        let go_template = infill.go_template.as_deref().or(go_template);
        let go_template = go_template.filter(|_| infill.editor.is_none()).map(GoTemplate::parse).transpose()?;
        if let Some(template) = go_template.filter(GoTemplate::takes_suffix) {
            let mask = Mask::new(&self.tokenizer);
            let rendered = template.render_infill(&mask.hide_text(&infill.prefix), &mask.hide_text(&infill.suffix));
            return Ok(self.encode_masked(&rendered.map_err(|failure| render::explain(failure, &mask))?, &mask));
        }
        let markers = self.markers().ok_or_else(|| {
            Error::Template(
                "the model has no tokens for fill-in-the-middle, so it takes no suffix. Use a code model that has them."
                    .into(),
            )
        })?;
        let prefix = self.encode(&infill.prefix, false, false);
        let suffix = self.encode(&infill.suffix, false, false);
        let Some(editor) = &infill.editor else {
            let parts = [&[markers.prefix], &prefix[..], &[markers.suffix], &suffix, &[markers.middle]];
            return Ok(self.with_bos(parts.concat()));
        };

        let line_start = self.encode(&editor.line_start, false, true);
        let near_text = |budget: usize| {
            let prefix = &prefix[prefix.len().saturating_sub(budget / 4 * 3)..];
            let suffix = &suffix[..suffix.len().min((budget / 4).saturating_sub(2 + line_start.len()))];
            let mut halves = [[&[markers.prefix], prefix, &line_start].concat(), [&[markers.suffix], suffix].concat()];
            if editor.suffix_first {
                halves.reverse();
            }
            self.with_bos([&halves.concat()[..], &[markers.middle]].concat())
        };
        let mut near = near_text(editor.near_tokens);
        if near.len() >= window {
            near = near_text(window / 4 * 3);
        }
        let far = self.encode_snippets(&editor.snippets);
        let share = window.saturating_sub(editor.near_tokens).saturating_sub_signed(editor.reserved_tokens);
        let room = share.min(window.saturating_sub(near.len()).saturating_sub(editor.answer_tokens));
        Ok([&far[far.len().saturating_sub(room)..], &near].concat())
    }

    /// The names and the separator are llama-server's, so that an editor gets the answers that it got there.
    fn encode_snippets(&self, snippets: &[Snippet]) -> Vec<u32> {
        let InfillTokens { repository, file, .. } = self.tokenizer.special_tokens.infill;
        let plain = |text: &str| self.encode(text, false, false);
        let heading = |marker: Option<u32>, name: &str| Some([vec![marker?], plain(&format!("{name}\n"))].concat());
        let mut ids = heading(repository, "myproject").unwrap_or_default();
        for Snippet { filename, text } in snippets {
            ids.extend(heading(file, filename).unwrap_or_else(|| plain("\n\n--- snippet ---\n\n")));
            ids.extend(plain(text));
        }
        ids.extend(heading(file, "filename").unwrap_or_default());
        ids
    }
}
