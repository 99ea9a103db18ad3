//! DeepSeek V3.1: a section of `<｜tool▁call▁begin｜>name<｜tool▁sep｜>{…}<｜tool▁call▁end｜>`. V3 and R1 write `function` before the
//! separator, and after it the name and a fenced block of JSON.

use super::*;

const SECTION: &str = "<｜tool▁calls▁begin｜>";
const SECTION_END: &str = "<｜tool▁calls▁end｜>";
const CALL: &str = "<｜tool▁call▁begin｜>";
const CALL_END: &str = "<｜tool▁call▁end｜>";
const SEPARATOR: &str = "<｜tool▁sep｜>";
const FENCE: &str = "```json";
const FENCE_END: &str = "```";

const FORMAT: CallFormat = CallFormat {
    name: "deepseek",
    signs: &[SEPARATOR],
    openers: &[SECTION, CALL],
    bare_opener: None,
    closers: &[CALL_END, SECTION_END],
    inner_markers: &[SEPARATOR],
    parse: |body| body.each_call(&[SECTION, CALL, SECTION_END], call),
    grammar: |grammar, tools, parallel| {
        section(grammar, tools, parallel, |grammar, tool| {
            Ok(format!("{} {} {}", literal(&tool.name), grammar.markup(SEPARATOR), grammar.json_arguments(tool)?))
        })
    },
    template: TemplateNeeds { instructions: Some(instructions), ..TemplateNeeds::NONE },
    #[cfg(test)]
    spell: |calls, out| {
        out.mark(SECTION);
        for call in out.separated(calls, "") {
            call.mark(CALL).name().mark(SEPARATOR).arguments().mark(CALL_END);
        }
        out.mark(SECTION_END);
    },
};

pub static DEEPSEEK: CallFormat = FORMAT;
/// It has no instructions, so R1's distilled models, whose templates list no tools, get the generic format.
pub static DEEPSEEK_R1: CallFormat = CallFormat {
    name: "deepseek-r1",
    signs: &[SEPARATOR, FENCE],
    grammar: |grammar, tools, parallel| {
        section(grammar, tools, parallel, |grammar, tool| {
            let head = literal(&format!("{}\n{FENCE}\n", tool.name));
            let tail = literal(&format!("\n{FENCE_END}"));
            Ok(format!(r#""function" {} {head} {} {tail}"#, grammar.markup(SEPARATOR), grammar.json_arguments(tool)?))
        })
    },
    template: TemplateNeeds::NONE,
    #[cfg(test)]
    spell: |calls, out| {
        out.mark(SECTION);
        for call in out.separated(calls, "\n") {
            call.mark(CALL).text("function").mark(SEPARATOR).name().text("\n");
            call.mark(FENCE).text("\n").arguments().text("\n").mark(FENCE_END).mark(CALL_END);
        }
        out.mark(SECTION_END);
    },
    ..FORMAT
};

fn call(body: &mut Cursor) -> Parsed<ToolCall> {
    let mut name = body.name()?;
    let has_separator = body.skip_all(&[SEPARATOR]);
    if name == "function" && !body.rest.trim_start().starts_with('{') {
        name = body.name()?;
    } else if !has_separator && !body.tools.has_tool(name) {
        name = name.strip_prefix("function").unwrap_or(name);
    }
    body.skip_all(&[FENCE, FENCE_END]);
    let call = body.call_with_json(name)?;
    body.skip_all(&[FENCE_END]);
    Ok(call)
}

fn section(
    grammar: &mut AnswerGrammar,
    tools: &[&Tool],
    parallel: bool,
    body: fn(&mut AnswerGrammar, &Tool) -> Enforced<String>,
) -> Enforced<String> {
    let body = grammar.any_tool(tools, body)?;
    Ok(grammar.section([SECTION, SECTION_END], [CALL, CALL_END], &body, parallel))
}

/// V3.1's template lists no tools. The headings are those that its model card has callers write.
fn instructions(definitions: &[Value]) -> String {
    let mut text = "## Tools\nYou have access to the following tools:\n".to_owned();
    for definition in definitions {
        let function = &definition["function"];
        let [name, description] = ["name", "description"].map(|key| function[key].as_str().unwrap_or_default());
        text += &format!("\n### {name}\nDescription: {description}\n\nParameters: {}\n", function["parameters"]);
    }
    format!(
        "{text}\nTo use tools, write exactly this, with the arguments as JSON and nothing between two calls:\n\
         {SECTION}{CALL}tool_call_name{SEPARATOR}tool_call_arguments{CALL_END}{SECTION_END}"
    )
}
