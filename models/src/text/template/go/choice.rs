//! Which template a model with both kinds uses. As in Ollama, it is the Go template unless the Jinja one can do more.

use super::GoTemplate;
use crate::text::Conventions;

/// What a template can do, judged by its source.
#[derive(Clone, Copy)]
struct Abilities {
    lists_tools: bool,
    /// Whether it also renders earlier calls and their results.
    renders_results: bool,
    thinks: bool,
    infills: bool,
}

impl Abilities {
    fn counted(self) -> [bool; 3] {
        [self.lists_tools, self.thinks, self.infills]
    }

    fn count(self) -> usize {
        self.counted().into_iter().filter(|&has| has).count()
    }

    fn of_jinja(source: &str) -> Abilities {
        let source = source.replace('"', "'");
        let has_any = |signs: &[&str]| signs.iter().any(|sign| source.contains(sign));
        let results = ["tool_response", "tool_results", "role'] == 'tool'", "message.role == 'tool'", "ipython"];
        let strips_reasoning =
            has_any(&["content.split('</think>')"]) && !has_any(&["reasoning_content", "<SPECIAL_12>"]);
        Abilities {
            lists_tools: has_any(&["tools", "tool_call"]),
            renders_results: has_any(&["tool_calls", "assistant_tool_call"]) && has_any(&results),
            thinks: (has_any(&["<think>"]) && has_any(&["</think>"])) || strips_reasoning,
            infills: false,
        }
    }
}

impl GoTemplate {
    fn abilities(&self) -> Abilities {
        let results = [r#"eq .Role "tool""#, "tool_response", "TOOL_RESULTS"];
        Abilities {
            lists_tools: self.uses("tools"),
            renders_results: self.lists_and_calls_tools() && results.iter().any(|sign| self.source.contains(sign)),
            thinks: self.uses("messages") && self.uses("thinking"),
            infills: self.takes_suffix(),
        }
    }

    fn lists_and_calls_tools(&self) -> bool {
        self.uses("tools") && self.uses("toolcalls")
    }

    /// Whether chats are to use this Jinja template instead.
    pub(in crate::text) fn yields_to(&self, jinja: &str) -> bool {
        let own = self.abilities();
        let other = Abilities::of_jinja(jinja);
        if other.count() > own.count() {
            return other.renders_results || !own.renders_results;
        }
        own.counted() == other.counted() && other.renders_results && !own.renders_results
    }

    /// Its formats for tool calls and reasoning.
    pub(in crate::text) fn conventions(&self) -> Conventions {
        Conventions::of(&self.source, self.uses("tools"), self.lists_and_calls_tools())
    }
}
