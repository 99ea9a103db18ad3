//! The text of a Modelfile, read and written as Ollama does.
//!
//! Each line is a keyword and a value. A value that begins with `"` or `"""` goes on until a line ends with the same.

use std::fmt;
use std::iter::Enumerate;
use std::str::{FromStr, Lines};

use serde_json::{Value, json};
use tallow_models::text::GoTemplate;

use super::directives::{Directives, StoredMessage};
use crate::{Error, Result};

/// Ollama's parameters, by type. Those for the runner and for samplers that it has dropped are only kept.
const INTEGERS: &str = "num_ctx num_predict num_keep seed top_k repeat_last_n num_batch num_gpu main_gpu num_thread \
                        draft_num_predict mirostat";
const FLOATS: &str = "temperature top_p min_p typical_p repeat_penalty presence_penalty frequency_penalty mirostat_tau \
                      mirostat_eta tfs_z";
const SWITCHES: &str = "use_mmap use_mlock penalize_newline low_vram f16_kv logits_all vocab_only";

/// A parsed Modelfile.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Modelfile {
    /// A model's name or path, and maybe the path of its projector.
    pub from: Vec<String>,
    /// Paths of LoRA adapters.
    pub adapters: Vec<String>,
    /// All else.
    pub directives: Directives,
}

fn split_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// The value that begins with `start`, and takes more `lines` while a quote is open.
fn read_value(start: &str, lines: &mut Enumerate<Lines>) -> Result<String, String> {
    let Some(quote) = ["\"\"\"", "\""].into_iter().find(|quote| start.starts_with(quote)) else {
        let value = start.trim_end();
        return if value.is_empty() { Err("a value is missing".into()) } else { Ok(value.to_owned()) };
    };
    let mut text = start[quote.len()..].to_owned();
    loop {
        if let Some(value) = text.trim_end().strip_suffix(quote) {
            return Ok(value.to_owned());
        }
        let (_, line) = lines.next().ok_or(format!("the {quote} that opens here is never closed"))?;
        text += "\n";
        text += line;
    }
}

fn parameter_value(name: &str, text: &str) -> Result<Value, String> {
    let is_in = |names: &str| names.split_whitespace().any(|known| known == name);
    let (value, expected) = if is_in(INTEGERS) {
        (text.parse::<i64>().ok().map(Value::from), "a whole number")
    } else if is_in(FLOATS) {
        (text.parse::<f64>().ok().filter(|number| number.is_finite()).map(Value::from), "a number")
    } else if is_in(SWITCHES) {
        (text.to_lowercase().parse::<bool>().ok().map(Value::from), "true or false")
    } else {
        return Err(format!("there is no parameter \"{name:.40}\""));
    };
    value.ok_or(format!("{name} is \"{text:.40}\", but must be {expected}"))
}

impl Modelfile {
    fn add_line(&mut self, line: &str, lines: &mut Enumerate<Lines>) -> Result<(), String> {
        let directives = &mut self.directives;
        let (keyword, rest) = split_word(line);
        match keyword.to_uppercase().as_str() {
            "FROM" => self.from.push(read_value(rest, lines)?),
            "ADAPTER" => self.adapters.push(read_value(rest, lines)?),
            "SYSTEM" => directives.system = Some(read_value(rest, lines)?),
            "LICENSE" => directives.licenses.push(read_value(rest, lines)?),
            "RENDERER" => directives.renderer = Some(read_value(rest, lines)?),
            "PARSER" => directives.parser = Some(read_value(rest, lines)?),
            // It names a version of Ollama.
            "REQUIRES" => drop(read_value(rest, lines)?),
            "TEMPLATE" => {
                let template = directives.template.insert(read_value(rest, lines)?);
                GoTemplate::parse(template).map_err(|cause| cause.to_string())?;
            }
            "MESSAGE" => {
                let (role, rest) = split_word(rest);
                let message = StoredMessage { role: role.to_lowercase(), content: read_value(rest, lines)? };
                message.to_message().map_err(|cause| cause.to_string())?;
                directives.messages.push(message);
            }
            "PARAMETER" => {
                let (name, rest) = split_word(rest);
                let name = name.to_lowercase();
                let text = read_value(rest, lines)?;
                if name != "stop" {
                    directives.parameters.insert(name.clone(), parameter_value(&name, &text)?);
                } else if let Value::Array(stops) = directives.parameters.entry(name).or_insert(json!([])) {
                    stops.push(text.into());
                }
            }
            "DRAFT" => return Err("Tallow has no DRAFT. Serve the model with --model-draft instead".into()),
            _ => {
                let known =
                    "FROM, PARAMETER, TEMPLATE, SYSTEM, MESSAGE, ADAPTER, LICENSE, RENDERER, PARSER or REQUIRES";
                return Err(format!("\"{keyword:.40}\" is not one of {known}"));
            }
        }
        Ok(())
    }
}

impl FromStr for Modelfile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Modelfile> {
        let mut modelfile = Modelfile::default();
        let mut lines = text.lines().enumerate();
        while let Some((index, line)) = lines.next() {
            let line = line.trim_start();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            modelfile.add_line(line, &mut lines).map_err(|cause| {
                Error::Invalid(format!("line {} of the Modelfile: {}.", index + 1, cause.trim_end_matches('.')))
            })?;
        }
        if modelfile.from.is_empty() {
            return Err(Error::Invalid("the Modelfile has no FROM line. Name a model or a file with one.".into()));
        }
        Ok(modelfile)
    }
}

fn write_line(f: &mut fmt::Formatter, start: &str, value: &str) -> fmt::Result {
    let needs_quotes = value.is_empty() || value.contains('\n') || value.starts_with('"') || value != value.trim();
    let quote = if needs_quotes { "\"\"\"" } else { "" };
    writeln!(f, "{start} {quote}{value}{quote}")
}

impl fmt::Display for Modelfile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Directives { template, system, parameters: _, messages, licenses, renderer, parser } = &self.directives;
        let texts = [
            ("FROM", &self.from[..]),
            ("ADAPTER", &self.adapters),
            ("TEMPLATE", template.as_slice()),
            ("SYSTEM", system.as_slice()),
            ("RENDERER", renderer.as_slice()),
            ("PARSER", parser.as_slice()),
        ];
        for (keyword, values) in texts {
            values.iter().try_for_each(|value| write_line(f, keyword, value))?;
        }
        for (name, value) in self.directives.parameter_lines() {
            let text = value.as_str().map_or(value.to_string(), str::to_owned);
            write_line(f, &format!("PARAMETER {name}"), &text)?;
        }
        licenses.iter().try_for_each(|license| write_line(f, "LICENSE", license))?;
        messages.iter().try_for_each(|message| write_line(f, &format!("MESSAGE {}", message.role), &message.content))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "# A comment.\n  from base:7b\nSYSTEM \"\"\"Say \"hi\".\n# Not a comment. \"\"\"  \n\n\
                        parameter\tTemperature 0.5\nPARAMETER stop \" a\"\nPARAMETER stop <b>\nMessage USER \"x\ny\"";

    #[test]
    fn quotes_comments_and_any_case_are_read_as_ollama_reads_them_and_written_back() {
        let modelfile: Modelfile = TEXT.parse().unwrap();
        let expected = json!({
            "system": "Say \"hi\".\n# Not a comment. ",
            "parameters": {"temperature": 0.5, "stop": [" a", "<b>"]},
            "messages": [{"role": "user", "content": "x\ny"}],
        });
        assert_eq!(modelfile.directives, serde_json::from_value(expected).unwrap());
        assert_eq!(modelfile.from, ["base:7b"]);
        assert_eq!(modelfile.to_string().parse::<Modelfile>().unwrap(), modelfile);
    }

    #[test]
    fn an_error_has_its_line_and_its_cause() {
        for (line, words) in [
            ("SYSTEM \"\"\"open\nFROM b", "never closed"),
            ("SYSTEMS a", "\"SYSTEMS\" is not one of"),
            ("SYSTEM", "value is missing"),
            ("PARAMETER top_k 0.5", "must be a whole number"),
            ("PARAMETER heat 1", "no parameter \"heat\""),
            ("MESSAGE robot hi", "\"robot\" is no role"),
            ("TEMPLATE \"\"\"a\n{{ if }}\"\"\"", "template cannot be read: line 2"),
        ] {
            let message = format!("FROM a\nSYSTEM \"b\nc\"\n{line}").parse::<Modelfile>().unwrap_err().to_string();
            assert!(message.starts_with("line 4 of the Modelfile") && message.contains(words), "{message}");
        }
        assert!("SYSTEM a".parse::<Modelfile>().unwrap_err().to_string().contains("no FROM"));
    }
}
