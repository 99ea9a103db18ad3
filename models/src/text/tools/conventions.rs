//! A model's formats for tool calls and reasoning, which are detected from its chat template.

use super::formats::{CallFormat, FORMATS, GENERIC, harmony};

/// Each format of reasoning, as its opening and its closing marker.
const REASONING_MARKERS: [[&str; 2]; 3] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<|channel>", "<channel|>"]];

/// The formats in which a model writes tool calls and reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conventions {
    /// Its tool-call format.
    pub format: &'static CallFormat,
    /// The markers that open and close its reasoning, if it is a reasoning model.
    pub thought: Option<[&'static str; 2]>,
}

impl Default for Conventions {
    fn default() -> Conventions {
        Conventions { format: &GENERIC, thought: None }
    }
}

impl Conventions {
    /// The flags are whether the template shows the model the tools that it is given, and earlier calls.
    pub(in crate::text) fn of(source: &str, lists_tools: bool, renders_calls: bool) -> Conventions {
        let detected = FORMATS.iter().find(|format| format.signs.iter().all(|sign| source.contains(sign)));
        if detected.is_some_and(|&format| *format == harmony::HARMONY) {
            return Conventions { format: &harmony::HARMONY, thought: Some(harmony::THOUGHT) };
        }
        let usable = detected.filter(|format| renders_calls && (lists_tools || format.template.instructions.is_some()));
        let thought =
            REASONING_MARKERS.into_iter().find(|markers| markers.iter().any(|marker| source.contains(marker)));
        Conventions { format: usable.map_or(&GENERIC, |format| format), thought }
    }

    /// Whether every answer is in channels, whose headers have to be read even with no tools and no reasoning.
    pub fn has_channels(&self) -> bool {
        *self.format == harmony::HARMONY
    }

    /// Whether `spelling` opens or closes reasoning. Templates look for these to remove reasoning from earlier turns.
    pub(in crate::text) fn marks_reasoning(spelling: &str) -> bool {
        REASONING_MARKERS.as_flattened().contains(&spelling)
    }
}
