//! Kimi K2: a section of `<|tool_call_begin|>functions.name:0<|tool_call_argument_begin|>{…}<|tool_call_end|>`.

use super::*;

const SECTION: &str = "<|tool_calls_section_begin|>";
const SECTION_END: &str = "<|tool_calls_section_end|>";
const CALL: &str = "<|tool_call_begin|>";
const CALL_END: &str = "<|tool_call_end|>";
const ARGUMENTS: &str = "<|tool_call_argument_begin|>";
const NAMESPACE: &str = "functions.";

pub static KIMI: CallFormat = CallFormat {
    name: "kimi",
    signs: &[SECTION],
    openers: &[SECTION, CALL],
    bare_opener: None,
    closers: &[CALL_END, SECTION_END],
    inner_markers: &[ARGUMENTS],
    parse: |body| body.each_call(&[SECTION, CALL, SECTION_END], call),
    grammar,
    template: TemplateNeeds::NONE,
    #[cfg(test)]
    spell: |calls, out| {
        out.mark(SECTION);
        for (index, call) in out.separated(calls, "").enumerate() {
            let id = format!("{NAMESPACE}{}:{index}", call.call.name);
            call.mark(CALL).text(&id).mark(ARGUMENTS).arguments().mark(CALL_END);
        }
        out.mark(SECTION_END);
    },
};

fn call(body: &mut Cursor) -> Parsed<ToolCall> {
    let id = body.name()?;
    let name = id.rsplit_once(':').filter(|(_, index)| index.parse::<u32>().is_ok()).map_or(id, |(name, _)| name);
    body.skip_all(&[ARGUMENTS]);
    body.call_with_json(name.strip_prefix(NAMESPACE).unwrap_or(name))
}

fn grammar(grammar: &mut AnswerGrammar, tools: &[&Tool], parallel: bool) -> Enforced<String> {
    let body = grammar.any_tool(tools, |grammar, tool| {
        let name = literal(&format!("{NAMESPACE}{}:", tool.name));
        Ok(format!("{name} /[0-9]{{1,5}}/ {} {}", grammar.markup(ARGUMENTS), grammar.json_arguments(tool)?))
    })?;
    Ok(grammar.section([SECTION, SECTION_END], [CALL, CALL_END], &body, parallel))
}
