//! The flags that give each request its defaults.

use std::path::PathBuf;

use anyhow::{Context, Result};
use tallow::{Format, Request};

#[derive(clap::Args)]
#[command(next_help_heading = "Answers")]
pub struct RequestFlags {
    /// End an answer before this text, in which \n is a line break; may be repeated
    #[arg(short, long, value_name = "TEXT", value_parser = unescape)]
    reverse_prompt: Vec<String>,
    /// Keep answers in this GBNF grammar
    #[arg(long, value_name = "GBNF", group = "format")]
    grammar: Option<String>,
    /// The same, from a file
    #[arg(long, value_name = "FILE", group = "format")]
    grammar_file: Option<PathBuf>,
    /// Keep answers to JSON that fits this schema
    #[arg(short, long, value_name = "SCHEMA", group = "format")]
    json_schema: Option<String>,
    /// The same, from a file (also -jf)
    #[arg(long, value_name = "FILE", group = "format")]
    json_schema_file: Option<PathBuf>,
    /// Close the model's reasoning after N tokens; -1 is never
    #[arg(long, value_name = "N")]
    reasoning_budget: Option<i64>,
    /// What reasoning that is closed so ends with
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    reasoning_budget_message: String,
    #[command(flatten)]
    tolerated: ToleratedFlags,
}

/// The flags of that group which every command takes.
#[derive(clap::Args)]
pub struct ToleratedFlags {
    /// When an answer fills the window, forget the older half of it and go on
    #[arg(long, overrides_with = "no_context_shift")]
    context_shift: bool,
    #[arg(long, hide = true)]
    no_context_shift: bool,
    /// The prompt's first tokens, which a context shift keeps; -1 is all, up to half the window
    #[arg(long, value_name = "N", default_value_t = 0)]
    keep: i64,
    /// none leaves reasoning in the answer's text. With any other value it has a field of its own
    #[arg(long, value_name = "FORMAT")]
    reasoning_format: Option<String>,
}

fn unescape(text: &str) -> Result<String, String> {
    let unescape_part = |part: &str| part.replace("\\n", "\n").replace("\\r", "\r").replace("\\t", "\t");
    Ok(Vec::from_iter(text.split("\\\\").map(unescape_part)).join("\\"))
}

fn text_or_file(text: &Option<String>, file: &Option<PathBuf>) -> Result<Option<String>> {
    Ok(file.as_ref().map(tallow::read_text).transpose()?.or_else(|| text.clone()))
}

impl RequestFlags {
    fn format(&self) -> Result<Option<Format>> {
        if let Some(schema) = text_or_file(&self.json_schema, &self.json_schema_file)? {
            return Ok(Some(Format::Json(serde_json::from_str(&schema).context("the JSON schema cannot be read")?)));
        }
        Ok(text_or_file(&self.grammar, &self.grammar_file)?.filter(|grammar| !grammar.is_empty()).map(Format::Grammar))
    }

    /// A request with these settings, and no prompt yet.
    pub fn request(&self) -> Result<Request> {
        let mut request = Request::tokens([]);
        request.stop.clone_from(&self.reverse_prompt);
        request.format = self.format()?;
        request.reasoning_budget = self.reasoning_budget.and_then(|tokens| usize::try_from(tokens).ok());
        request.reasoning_budget_message.clone_from(&self.reasoning_budget_message);
        match self.tolerated.reasoning_format.as_deref() {
            Some("none") => request.inline_reasoning = true,
            None | Some("auto" | "deepseek") => {}
            Some(other) => {
                tracing::warn!("ignoring --reasoning-format {other:?}, so reasoning has only a field of its own")
            }
        }
        request.context_shift = self.tolerated.context_shift;
        request.keep = usize::try_from(self.tolerated.keep).unwrap_or(usize::MAX);
        Ok(request)
    }
}
