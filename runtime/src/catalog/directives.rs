//! What a Modelfile says about a model besides its files.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tallow_models::text::GoTemplate;

use crate::request::ollama::Parameters;
use crate::{Error, Message, Preset, Result, Role};

/// A model's TEMPLATE, SYSTEM, PARAMETER and other lines. Records store this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Directives {
    pub template: Option<String>,
    pub system: Option<String>,
    /// `stop` is a list.
    pub parameters: Map<String, Value>,
    pub messages: Vec<StoredMessage>,
    pub licenses: Vec<String>,
    /// The code with which Ollama renders the model's chats. With this, it has no use for the template.
    pub renderer: Option<String>,
    /// The code with which Ollama reads the answers. Tallow only keeps it.
    pub parser: Option<String>,
}

/// A MESSAGE line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct StoredMessage {
    pub role: String,
    pub content: String,
}

impl StoredMessage {
    pub(super) fn to_message(&self) -> Result<Message> {
        let roles = [Role::System, Role::User, Role::Assistant, Role::Tool];
        match roles.into_iter().find(|role| role.as_str().eq_ignore_ascii_case(&self.role)) {
            Some(role) => Ok(Message::new(role, &self.content)),
            None => Err(Error::Invalid(format!("\"{:.40}\" is no role. Use system, user or assistant.", self.role))),
        }
    }
}

#[derive(Deserialize)]
struct StopStrings {
    stop: Option<Vec<String>>,
}

impl Directives {
    /// Its parameters, if they have the types that they should.
    pub fn typed_parameters(&self) -> Result<Parameters> {
        self.parameters_as()
    }

    /// Its parameters as a Modelfile lists them, with a pair for each item of a list such as `stop`.
    pub fn parameter_lines(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.parameters.iter().flat_map(|(name, value)| {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            items.iter().map(move |item| (name, item))
        })
    }

    fn parameters_as<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        let invalid = |cause| Error::Invalid(format!("the model's parameters cannot be read: {cause}."));
        serde_json::from_value(self.parameters.clone().into()).map_err(invalid)
    }

    pub(super) fn preset(&self) -> Result<Preset> {
        let parameters = self.typed_parameters()?;
        let StopStrings { stop } = self.parameters_as()?;
        Ok(Preset {
            system: self.system.clone(),
            messages: self.messages.iter().map(StoredMessage::to_message).collect::<Result<_>>()?,
            template: self.template.clone().filter(|_| self.renderer.is_none()),
            sampling: parameters.sampling(),
            stop: stop.unwrap_or_default(),
            max_tokens: parameters.max_tokens().filter(|&limit| limit < usize::MAX),
            window: parameters.window(),
        })
    }

    /// Whether its template has a form for fill-in-the-middle.
    pub fn takes_suffix(&self) -> bool {
        self.template
            .as_deref()
            .is_some_and(|source| GoTemplate::parse(source).is_ok_and(|parsed| parsed.takes_suffix()))
    }

    /// Fails if a request could not use these.
    pub(super) fn check(&self) -> Result<()> {
        self.template.as_deref().map(GoTemplate::parse).transpose()?;
        // The vocabulary's size matters only for logit biases, and there are none.
        self.preset()?.sampling.validate(0).map_err(Error::Invalid)
    }

    /// Ollama's own command sends a Modelfile's line breaks as they were saved.
    pub(super) fn with_plain_line_breaks(mut self) -> Directives {
        let contents = self.messages.iter_mut().map(|message| &mut message.content);
        for text in self.template.iter_mut().chain(&mut self.system).chain(&mut self.licenses).chain(contents) {
            *text = text.replace("\r\n", "\n");
        }
        self
    }

    /// Takes from `parent` what it does not set itself. Licenses add up.
    pub(super) fn inheriting(self, parent: &Directives) -> Directives {
        let mut merged = parent.clone();
        merged.template = self.template.or(merged.template);
        merged.system = self.system.or(merged.system);
        merged.renderer = self.renderer.or(merged.renderer);
        merged.parser = self.parser.or(merged.parser);
        merged.parameters.extend(self.parameters);
        if !self.messages.is_empty() {
            merged.messages = self.messages;
        }
        merged.licenses.extend(self.licenses.into_iter().filter(|license| !parent.licenses.contains(license)));
        merged
    }
}
