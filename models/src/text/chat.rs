//! A conversation, before any template has seen it.

use serde_json::{Map, Value};

use super::{Tool, ToolCall, ToolChoice};
use crate::image::Image;

/// Who speaks in a [`Message`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Instructions that frame the conversation.
    System,
    /// Whoever asks.
    User,
    /// The model.
    Assistant,
    /// The result of a tool that the model called.
    Tool,
}

impl Role {
    /// The name by which chat templates know this role.
    pub fn as_str(self) -> &'static str {
        match self {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        }
    }
}

/// One turn of a [`Chat`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What they say. The spelling of a control token in here stays plain text.
    pub content: String,
    /// The model's reasoning before this answer. The template decides whether it is part of later prompts.
    pub reasoning: String,
    /// The tools that the model called.
    pub calls: Vec<ToolCall>,
    /// In a tool's result, the id of its call, if that had one.
    pub call_id: String,
    /// In a tool's result, the tool's name, if that is known.
    pub tool_name: String,
    pub(super) images: Vec<PlacedImage>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct PlacedImage {
    /// The byte of the message's `content` that the image comes before.
    offset: usize,
    image: Image,
}

/// A piece of a message's content.
pub(super) enum ContentPart<'a> {
    Text(&'a str),
    Image(&'a Image),
}

impl Message {
    /// A message in any role.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            reasoning: String::new(),
            calls: Vec::new(),
            call_id: String::new(),
            tool_name: String::new(),
            images: Vec::new(),
        }
    }

    /// Puts a `tallow::Image` after the text so far. What is then added to `content` follows it.
    pub fn push_image(&mut self, image: impl Into<Image>) {
        self.images.push(PlacedImage { offset: self.content.len(), image: image.into() });
    }

    #[doc(hidden)]
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.images.iter().map(|placed| &placed.image)
    }

    /// Puts `text` in the place of each image.
    #[doc(hidden)]
    pub fn replace_images(&mut self, text: &str) {
        let as_text = |part| if let ContentPart::Text(own) = part { own } else { text };
        self.content = self.parts().into_iter().map(as_text).collect();
        self.images.clear();
    }

    /// Its images and the text between them, in order. An empty message has one empty text.
    pub(super) fn parts(&self) -> Vec<ContentPart<'_>> {
        let mut parts = Vec::new();
        let mut done = 0;
        for placed in &self.images {
            // `content` is public, so it may have changed since the image was placed.
            let offset = self.content.floor_char_boundary(placed.offset).max(done);
            if offset > done {
                parts.push(ContentPart::Text(&self.content[done..offset]));
            }
            parts.push(ContentPart::Image(&placed.image));
            done = offset;
        }
        if done < self.content.len() || parts.is_empty() {
            parts.push(ContentPart::Text(&self.content[done..]));
        }
        parts
    }

    /// Appends another message's text and images. `push_text` appends each piece of text, and may rewrite it.
    pub(super) fn append(&mut self, other: &Message, push_text: impl Fn(&mut String, &str)) {
        for part in other.parts() {
            match part {
                ContentPart::Text(text) => push_text(&mut self.content, text),
                ContentPart::Image(image) => self.push_image(image.clone()),
            }
        }
    }

    /// Instructions that frame the conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// A turn of the user.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// The result of the call with this id.
    pub fn tool(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { call_id: call_id.into(), ..Self::new(Role::Tool, content) }
    }

    /// A turn of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }
}

/// A conversation, and how its prompt ends.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Chat {
    /// The turns so far, oldest first.
    pub messages: Vec<Message>,
    /// End the prompt by opening a new turn of the model. On by default.
    pub add_generation_prompt: bool,
    /// Leave the last message open, so that the model goes on with it. Overrides `add_generation_prompt`.
    pub continue_last: bool,
    /// The tools that the model may call.
    pub tools: Vec<Tool>,
    /// Whether the model may, must or must not call a tool.
    pub tool_choice: ToolChoice,
    /// Whether one answer may make several calls. On by default.
    pub parallel_calls: bool,
    /// More variables for the template, such as `enable_thinking` and `reasoning_effort`.
    pub variables: Map<String, Value>,
    /// A template in Go's syntax, as in a Modelfile, to use in place of the model's.
    pub go_template: Option<String>,
}

impl Chat {
    /// A conversation that the model answers in a new turn.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        Self {
            messages: messages.into_iter().collect(),
            add_generation_prompt: true,
            continue_last: false,
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            variables: Map::new(),
            go_template: None,
        }
    }

    /// The tools that the model is told of.
    #[doc(hidden)]
    pub fn offered(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }
}

impl Default for Chat {
    fn default() -> Self {
        Self::new([])
    }
}
