//! Gemma 4: `<|tool_call>call:name{key:<|"|>value<|"|>}<tool_call|>`. Keys are bare, and strings stand unescaped between
//! Gemma's own quotes.

use super::*;
use crate::text::Role;

const OPENER: &str = "<|tool_call>";
const CLOSER: &str = "<tool_call|>";
pub const QUOTE: &str = "<|\"|>";

pub static GEMMA: CallFormat = CallFormat {
    name: "gemma",
    signs: &[OPENER],
    openers: &[OPENER],
    bare_opener: None,
    closers: &[CLOSER],
    inner_markers: &[QUOTE],
    parse,
    grammar,
    template: TemplateNeeds { inline_schemas: true, finish: move_text_into_reasoning, ..TemplateNeeds::NONE },
    #[cfg(test)]
    spell: |calls, out| {
        for call in out.separated(calls, "") {
            call.mark(OPENER).mark("call:").name().arguments_between(QUOTE).mark(CLOSER);
        }
    },
};

fn parse(body: &mut Cursor) -> Parsed<Vec<ToolCall>> {
    body.each_call(&[OPENER, "call:"], |body| {
        let name = body.name()?;
        body.call_with_json(name)
    })
}

fn grammar(grammar: &mut AnswerGrammar, tools: &[&Tool], parallel: bool) -> Enforced<String> {
    let body = grammar.any_tool(tools, |grammar, tool| {
        Ok(format!("{} {}", literal(&format!("call:{}", tool.name)), grammar.arguments(tool, Notation::Gemma)?))
    })?;
    Ok(grammar.repeated(&format!("{} {body} {}", grammar.markup(OPENER), grammar.markup(CLOSER)), "", parallel))
}

/// The template puts the text beside a call after its results, and ends the turn there. In the turn that is under way,
/// that text goes with the reasoning instead. The template leaves out the reasoning of earlier turns.
fn move_text_into_reasoning(messages: &mut [Message]) {
    let current_turn = messages.iter_mut().rev().take_while(|message| message.role != Role::User);
    for message in current_turn.filter(|message| !message.calls.is_empty()) {
        message.reasoning += &std::mem::take(&mut message.content);
    }
}
