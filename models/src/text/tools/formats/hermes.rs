//! Hermes, Qwen2.5 and Qwen3: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`.

use super::*;

const OPENER: &str = "<tool_call>";
const CLOSER: &str = "</tool_call>";

const FORMAT: CallFormat = CallFormat {
    name: "hermes",
    signs: &[OPENER],
    openers: &[OPENER],
    // Small models often leave out the tags.
    bare_opener: Some(r#"{"name""#),
    closers: &[CLOSER],
    inner_markers: &[],
    parse: |body| body.named_objects(&[OPENER]),
    grammar,
    template: TemplateNeeds::NONE,
    #[cfg(test)]
    spell: |calls, out| {
        for call in out.separated(calls, "\n") {
            call.mark(OPENER).text("\n").named_object("arguments").text("\n").mark(CLOSER);
        }
    },
};

pub static HERMES: CallFormat = FORMAT;
/// The same, for a template that knows no tools. Tallow explains it in the system message.
pub static GENERIC: CallFormat = CallFormat { name: "generic", signs: &[], ..FORMAT };

fn grammar(grammar: &mut AnswerGrammar, tools: &[&Tool], parallel: bool) -> Enforced<String> {
    let body = grammar.any_tool(tools, |grammar, tool| grammar.named_object(tool, "arguments"))?;
    let call = format!(r#"{} "\n" {body} "\n" {}"#, grammar.markup(OPENER), grammar.markup(CLOSER));
    Ok(grammar.repeated(&call, "\n", parallel))
}
