//! A conversation, as `/v1/responses` takes it.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tallow::{Chat, Message, Request};

use super::items::Item;
use super::store::{Store, StoredItem};
use super::tools::Origins;
use crate::api::content::TextOr;
use crate::api::failure::Failure;
use crate::api::memory::Hold;
use crate::api::tools;

#[derive(Deserialize)]
pub struct Input {
    instructions: Option<String>,
    input: Option<TextOr<Value>>,
    previous_response_id: Option<String>,
    conversation: Option<IgnoredAny>,
    prompt: Option<IgnoredAny>,
    background: Option<bool>,
    tools: Option<Vec<Value>>,
    parallel_tool_calls: Option<bool>,
    reasoning: Option<Value>,
    tool_choice: Option<Value>,
    text: Option<Value>,
}

pub struct Conversation {
    pub chat: Chat,
    pub origins: Origins,
    /// All its items, with those of the earlier responses and those that it refers to.
    pub items: Vec<StoredItem>,
}

/// `hold` is charged for them, since a short request can refer to much.
fn recall(store: &Store, id: &str, hold: &mut Hold) -> Result<Vec<StoredItem>, Failure> {
    let items = store.get(id).ok_or_else(|| {
        Failure::invalid(format!(
            "\"{id:.80}\" was not found. Only recent responses are kept, until a restart. Send the whole conversation in input."
        ))
    })?;
    hold.grow(items.iter().map(|item| item.len()).sum())?;
    Ok(items)
}

impl Input {
    pub fn configure(&self, request: &mut Request) -> Result<(), Failure> {
        let Some(text) = &self.text else { return Ok(()) };
        request.format = tools::format(&text["format"])?;
        request.strict_format = tools::is_strict(&text["format"]);
        Ok(())
    }

    pub fn read(self, store: &Store, hold: &mut Hold) -> Result<Conversation, Failure> {
        Failure::refuse_any([
            ("conversation, because it stores none", self.conversation.is_some()),
            ("a stored prompt", self.prompt.is_some()),
            ("background", self.background == Some(true)),
        ])?;
        let mut items = match (&self.previous_response_id, &self.input) {
            (Some(id), _) => recall(store, id, hold)?,
            (None, Some(_)) => Vec::new(),
            (None, None) => return Err(Failure::invalid("input is missing. Send text or items.")),
        };
        let given = self.input.unwrap_or_default().items(|text| json!({ "role": "user", "content": text }));
        for (index, value) in given.into_iter().enumerate() {
            let unreadable =
                |cause| Failure::invalid(format!("input[{index}] cannot be read: {:.300}.", format!("{cause}")));
            match serde_path_to_error::deserialize::<_, Item>(&value).map_err(unreadable)?.reference() {
                Some(id) => items.extend(recall(store, id, hold)?),
                None => items.push(value.to_string().into()),
            }
        }

        let mut chat = Chat::new(self.instructions.filter(|text| !text.is_empty()).map(Message::system));
        let mut origins = Origins::default();
        chat.tools = origins.read(self.tools.as_deref().unwrap_or_default(), None)?;
        tools::think(&mut chat, &self.reasoning.unwrap_or_default()["effort"]);
        for json in &items {
            let item: Item = serde_json::from_str(json)
                .map_err(|cause| Failure::invalid(format!("an item cannot be read: {cause}.")))?;
            chat.tools.extend(origins.read(item.tools(), None)?);
            item.add_to(&mut chat)?;
        }
        tools::choose(&mut chat, self.tool_choice.as_ref())?;
        chat.parallel_calls = self.parallel_tool_calls != Some(false);
        Ok(Conversation { chat, origins, items })
    }
}
