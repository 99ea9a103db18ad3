//! The flags that choose a chat template, and set its variables.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Map, Value};
use tallow::Options;

#[derive(clap::Args)]
#[command(next_help_heading = "Chat template")]
pub struct TemplateFlags {
    /// A Jinja template to use in place of the model's, or the name of a built-in one such as chatml
    #[arg(long, value_name = "NAME|JINJA", value_parser = template)]
    pub chat_template: Vec<String>,
    /// The same, from a file
    #[arg(long, value_name = "FILE")]
    pub chat_template_file: Vec<PathBuf>,
    /// Variables for the template, as a JSON object. A request's own come first
    #[arg(long, value_name = "JSON", value_parser = variables)]
    chat_template_kwargs: Vec<Map<String, Value>>,
    /// Whether the model thinks before it answers. As in llama-server, auto is on (also -rea) [default: as the template has it]
    #[arg(long, value_name = "STATE", value_enum)]
    reasoning: Option<Reasoning>,
    /// How hard it thinks, such as low or high
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// Ask the template to keep the reasoning of earlier turns
    #[arg(long, overrides_with = "no_reasoning_preserve")]
    reasoning_preserve: bool,
    /// Ask it to leave that out
    #[arg(long)]
    no_reasoning_preserve: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Reasoning {
    #[value(aliases = ["true", "enabled", "1", "auto", "-1"])]
    On,
    #[value(aliases = ["false", "disabled", "0"])]
    Off,
}

fn template(text: &str) -> Result<String, String> {
    if text.contains("{{") || text.contains("{%") {
        return Ok(text.to_owned());
    }
    tallow::built_in_template(text).ok_or_else(|| {
        let names = Vec::from_iter(tallow::built_in_template_names()).join(", ");
        format!("give a Jinja template, here or with --chat-template-file, or one of these names: {names}")
    })
}

fn variables(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text)
        .map_err(|cause| format!("{cause}. Write a JSON object, as in '{{\"enable_thinking\": false}}'"))
}

/// The last of these files, or else the last of these templates.
pub fn choose(files: &[PathBuf], templates: &[String]) -> Result<Option<String>> {
    Ok(files.last().map(tallow::read_text).transpose()?.or_else(|| templates.last().cloned()))
}

impl TemplateFlags {
    pub fn apply(&self, options: &mut Options) -> Result<()> {
        options.chat_template = choose(&self.chat_template_file, &self.chat_template)?;
        let variables = &mut options.template_variables;
        if self.reasoning_preserve || self.no_reasoning_preserve {
            // Each family of templates has its own name for this.
            variables.insert("preserve_thinking".into(), self.reasoning_preserve.into());
            for name in ["clear_thinking", "truncate_history_thinking", "drop_thinking"] {
                variables.insert(name.into(), self.no_reasoning_preserve.into());
            }
        }
        variables.extend(self.chat_template_kwargs.iter().flatten().map(|(name, value)| (name.clone(), value.clone())));
        if let Some(reasoning) = self.reasoning {
            variables.insert("enable_thinking".into(), (reasoning == Reasoning::On).into());
        }
        if let Some(effort) = self.reasoning_effort.as_deref().filter(|&effort| effort != "default") {
            variables.insert("reasoning_effort".into(), effort.into());
        }
        Ok(())
    }
}
