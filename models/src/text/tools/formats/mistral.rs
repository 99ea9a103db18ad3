//! Mistral: `[TOOL_CALLS]name[CALL_ID]id[ARGS]{…}` with or without the id, and in older models
//! `[TOOL_CALLS][{"name": …, "arguments": {…}}]`.

use super::*;

const OPENER: &str = "[TOOL_CALLS]";
const CALL_ID: &str = "[CALL_ID]";
const ARGS: &str = "[ARGS]";
const ID_LEN: usize = 9;

const FORMAT: CallFormat = CallFormat {
    name: "mistral",
    signs: &[ARGS],
    openers: &[OPENER],
    bare_opener: None,
    closers: &[],
    inner_markers: &[CALL_ID, ARGS],
    parse,
    grammar,
    template: TemplateNeeds { short_ids: true, ..TemplateNeeds::NONE },
    #[cfg(test)]
    spell: |calls, out| {
        for call in out.separated(calls, "") {
            call.mark(OPENER).name().mark(CALL_ID).text("call00000").mark(ARGS).arguments();
        }
    },
};

pub static MISTRAL: CallFormat = FORMAT;
pub static MISTRAL_LIST: CallFormat = CallFormat {
    name: "mistral-list",
    signs: &[OPENER],
    parse: |body| body.named_objects(&[OPENER]),
    grammar: list_grammar,
    #[cfg(test)]
    spell: |calls, out| {
        out.mark(OPENER).mark("[");
        for call in out.separated(calls, ", ") {
            call.named_object("arguments");
        }
        out.mark("]");
    },
    ..FORMAT
};

fn parse(body: &mut Cursor) -> Parsed<Vec<ToolCall>> {
    body.each_call(&[OPENER], |body| {
        let mut name = body.name()?;
        if body.skip_all(&[CALL_ID]) {
            body.name()?;
        } else if !body.tools.has_tool(name) {
            // The id may have followed without its marker.
            let without_id = name.get(..name.len().saturating_sub(ID_LEN));
            name = without_id.filter(|name| body.tools.has_tool(name)).unwrap_or(name);
        }
        body.skip_all(&[ARGS]);
        body.call_with_json(name)
    })
}

fn grammar(grammar: &mut AnswerGrammar, tools: &[&Tool], parallel: bool) -> Enforced<String> {
    let body = grammar.any_tool(tools, |grammar, tool| {
        let id = format!("({} /[a-zA-Z0-9]{{{ID_LEN}}}/)?", grammar.markup(CALL_ID));
        Ok(format!("{} {id} {} {}", literal(&tool.name), grammar.markup(ARGS), grammar.json_arguments(tool)?))
    })?;
    Ok(grammar.repeated(&format!("{} {body}", grammar.markup(OPENER)), "", parallel))
}

fn list_grammar(grammar: &mut AnswerGrammar, tools: &[&Tool], parallel: bool) -> Enforced<String> {
    let call = grammar.any_tool(tools, |grammar, tool| grammar.named_object(tool, "arguments"))?;
    Ok(format!(r#"{} "[" {} "]""#, grammar.markup(OPENER), grammar.repeated(&call, ", ", parallel)))
}
