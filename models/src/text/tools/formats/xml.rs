//! Qwen3-Coder and Qwen3.5:
//!
//! ```text
//! <tool_call>
//! <function=name>
//! <parameter=key>
//! value
//! </parameter>
//! </function>
//! </tool_call>
//! ```

use super::*;

const OPENER: &str = "<tool_call>";
const CLOSER: &str = "</tool_call>";
const FUNCTION: &str = "<function=";
const FUNCTION_END: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";

pub static XML: CallFormat = CallFormat {
    name: "xml",
    signs: &[FUNCTION],
    // Qwen3-Coder often leaves out the outer tag.
    openers: &[OPENER, FUNCTION],
    bare_opener: None,
    closers: &[CLOSER],
    inner_markers: &[],
    parse: |body| body.each_call(&[OPENER], function),
    grammar,
    template: TemplateNeeds::NONE,
    #[cfg(test)]
    spell: |calls, out| {
        for call in out.separated(calls, "\n") {
            call.mark(OPENER).text("\n").mark(&format!("{FUNCTION}{}>", call.call.name)).text("\n");
            for (key, text) in call.raw_arguments() {
                call.mark(&format!("{PARAMETER}{key}>"))
                    .raw(&format!("\n{text}\n"))
                    .mark(&format!("{PARAMETER_END}\n"));
            }
            call.mark(FUNCTION_END).text("\n").mark(CLOSER);
        }
    },
};

/// If `text` starts with a tag such as `<function=name>`, returns the name and the text after the tag.
fn split_tag<'a>(text: &'a str, start: &str) -> Option<(&'a str, &'a str)> {
    let (name, rest) = text.strip_prefix(start)?.split_once('>')?;
    let name = name.trim().trim_matches(['"', '\'']);
    (!name.contains(['<', '\n'])).then_some((name, rest))
}

/// Takes such a tag, and any copies of it that follow at once.
fn tag<'a>(body: &mut Cursor<'a>, start: &str) -> Option<&'a str> {
    let (name, mut rest) = split_tag(body.rest.trim_start(), start)?;
    while let Some((_, after_copy)) = split_tag(rest, start).filter(|(other, _)| *other == name) {
        rest = after_copy;
    }
    body.rest = rest;
    Some(name)
}

fn function(body: &mut Cursor) -> Parsed<ToolCall> {
    let name = tag(body, FUNCTION).ok_or(ParseError::Malformed)?;
    let mut arguments = Map::new();
    while let Some(key) = tag(body, PARAMETER) {
        let is_awaited =
            |other: &str| other != key && !arguments.contains_key(other) && body.tools.may_take(name, other);
        let (text, rest) = match body.tools.split_json(name, key, body.rest, PARAMETER_END) {
            Some((json, rest)) => (json, &rest[PARAMETER_END.len()..]),
            None => split_value(body.rest, body.is_closed, is_awaited)?,
        };
        // One line break on each side of the value belongs to the markup.
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        arguments.insert(key.to_owned(), body.tools.argument(name, key, text));
        body.rest = rest;
        // After more line breaks, a further closer could end an empty value that has lost its opening tag.
        while let Some(rest) = body.rest.strip_prefix('\n').unwrap_or(body.rest).strip_prefix(PARAMETER_END) {
            body.rest = rest;
        }
    }
    // With neither closer, further parameters may have been cut off.
    let has_ended = body.skip_all(&[FUNCTION_END]) || (body.is_closed && body.is_at_end());
    if has_ended { Cursor::call(name, arguments.into()) } else { Err(ParseError::Malformed) }
}

/// Splits a value from what follows its closing tag. Without that tag, it ends where an awaited parameter begins a line,
/// or with the function. Any other opening tag in a value leaves it in doubt.
fn split_value(text: &str, is_closed: bool, is_awaited: impl Fn(&str) -> bool) -> Parsed<(&str, &str)> {
    let closed = text.split_once(PARAMETER_END);
    let (value, rest) = closed.unwrap_or((text, ""));
    for (start, _) in value.match_indices(PARAMETER).take(MAX_RECOVERIES) {
        let Some((key, _)) = split_tag(&value[start..], PARAMETER) else { continue };
        let before = &value[..start];
        let is_in_same_call = [FUNCTION_END, FUNCTION].iter().all(|tag| !before.contains(tag));
        // If the parameter is given later in this call, this tag is only quoted.
        let later = rest.split(FUNCTION_END).next().unwrap_or_default();
        if is_in_same_call && later.contains(&format!("{PARAMETER}{key}>")) {
            continue;
        }
        let has_misspelled_closer = before.lines().next_back().is_some_and(|line| line.starts_with("</param"));
        let is_sure = is_in_same_call && before.ends_with('\n') && !has_misspelled_closer && is_awaited(key);
        return if is_sure { Ok(text.split_at(start)) } else { Err(ParseError::Malformed) };
    }
    let unclosed = value.trim_end().strip_suffix(FUNCTION_END).filter(|value| is_closed && value.ends_with('\n'));
    closed.or(unclosed.map(|value| text.split_at(value.len()))).ok_or(ParseError::Unterminated)
}

fn grammar(grammar: &mut AnswerGrammar, tools: &[&Tool], parallel: bool) -> Enforced<String> {
    const ELEMENTS: Elements = Elements {
        before_key: PARAMETER,
        after_key: ">\n",
        before_end: "\n",
        end: PARAMETER_END,
        after_end: "\n",
        closer: FUNCTION_END,
    };
    let body = grammar.any_tool(tools, |grammar, tool| {
        let head = literal(&format!("{FUNCTION}{}>\n", tool.name));
        Ok(format!("{head} {}", grammar.arguments(tool, Notation::Elements(ELEMENTS))?))
    })?;
    let call = format!(r#"{} "\n" {body} "\n" {}"#, grammar.markup(OPENER), grammar.markup(CLOSER));
    Ok(grammar.repeated(&call, "\n", parallel))
}
