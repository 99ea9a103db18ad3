//! GLM: `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`. Up to GLM-4.6, a line break
//! follows the name and each element.

use super::*;

const OPENER: &str = "<tool_call>";
const CLOSER: &str = "</tool_call>";
const KEY: &str = "<arg_key>";
const KEY_END: &str = "</arg_key>";
const VALUE: &str = "<arg_value>";
const VALUE_END: &str = "</arg_value>";

const FORMAT: CallFormat = CallFormat {
    name: "glm",
    signs: &[KEY],
    openers: &[OPENER],
    bare_opener: None,
    closers: &[CLOSER],
    inner_markers: &[KEY, KEY_END, VALUE, VALUE_END],
    parse: |body| body.each_call(&[OPENER], call),
    grammar: |grammar, tools, parallel| self::grammar(grammar, tools, parallel, ELEMENTS),
    template: TemplateNeeds::NONE,
    #[cfg(test)]
    spell: |calls, out| spell(calls, out, ""),
};

pub static GLM: CallFormat = FORMAT;
pub static GLM_LINES: CallFormat = CallFormat {
    name: "glm-lines",
    signs: &["</arg_key>\n<arg_value>"],
    grammar: |grammar, tools, parallel| {
        let elements = Elements { after_key: "</arg_key>\n<arg_value>", after_end: "\n", ..ELEMENTS };
        self::grammar(grammar, tools, parallel, elements)
    },
    #[cfg(test)]
    spell: |calls, out| spell(calls, out, "\n"),
    ..FORMAT
};

const ELEMENTS: Elements = Elements {
    before_key: KEY,
    after_key: "</arg_key><arg_value>",
    before_end: "",
    end: VALUE_END,
    after_end: "",
    closer: CLOSER,
};

fn call(body: &mut Cursor) -> Parsed<ToolCall> {
    let name = body.name()?;
    let mut arguments = Map::new();
    while body.skip_all(&[KEY]) {
        let (head, rest) = body.rest.split_once(VALUE).ok_or(ParseError::Malformed)?;
        let key = head.trim().trim_end_matches(KEY_END).trim_end();
        if key.contains('<') {
            return Err(ParseError::Malformed);
        }
        let gap = &head[head.trim_end().len()..];
        let rest = rest.trim_start_matches(VALUE);
        let is_awaited =
            |other: &str| other != key && !arguments.contains_key(other) && body.tools.may_take(name, other);
        let (text, rest) = match body.tools.split_json(name, key, rest, VALUE_END) {
            Some(json_and_rest) => json_and_rest,
            None => split_value(rest, gap, is_awaited)?,
        };
        arguments.insert(key.to_owned(), body.tools.argument(name, key, text));
        body.rest = rest;
        body.skip_all(&[VALUE_END]);
    }
    // Nothing else ends a call, so one that was cut off would look whole.
    let has_ended =
        body.rest.trim_start().starts_with(OPENER) || (body.is_at_end() && (body.is_closed || body.ends_turn));
    if has_ended { Cursor::call(name, arguments.into()) } else { Err(ParseError::Malformed) }
}

/// Splits a value from its closing tag. Without that tag, it ends with `gap` before the key of an awaited parameter. Any
/// other of the format's tags in a value leaves it in doubt.
fn split_value<'a>(text: &'a str, gap: &str, is_awaited: impl Fn(&str) -> bool) -> Parsed<(&'a str, &'a str)> {
    let end = text.find(VALUE_END).ok_or(ParseError::Unterminated)?;
    let Some(first_tag) = [KEY, KEY_END, VALUE].iter().filter_map(|tag| text[..end].find(tag)).min() else {
        return Ok(text.split_at(end));
    };
    let (value, rest) = text.split_at(first_tag);
    match rest.strip_prefix(KEY).and_then(|rest| rest.split_once(KEY_END)) {
        Some((key, after_key))
            if is_awaited(key) && after_key.trim_start().starts_with(VALUE) && !value.contains(OPENER) =>
        {
            Ok((value.strip_suffix(gap).unwrap_or(value), rest))
        }
        _ => Err(ParseError::Malformed),
    }
}

fn grammar(grammar: &mut AnswerGrammar, tools: &[&Tool], parallel: bool, elements: Elements) -> Enforced<String> {
    let gap = elements.after_end;
    let body = grammar.any_tool(tools, |grammar, tool| {
        let head = literal(&format!("{}{gap}", tool.name));
        Ok(format!("{head} {}", grammar.arguments(tool, Notation::Elements(elements))?))
    })?;
    Ok(grammar.repeated(&format!("{} {body}", grammar.markup(OPENER)), gap, parallel))
}

#[cfg(test)]
fn spell(calls: &[ToolCall], out: &mut crate::text::tests::Spelling, gap: &str) {
    for call in out.separated(calls, gap) {
        call.mark(OPENER).name().text(gap);
        for (key, text) in call.raw_arguments() {
            call.mark(KEY).text(&key).mark(KEY_END).text(gap).mark(VALUE).raw(&text).mark(VALUE_END).text(gap);
        }
        call.mark(CLOSER);
    }
}
