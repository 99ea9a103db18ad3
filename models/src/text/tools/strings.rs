//! What a schema asks of a string, in the two forms in which llguidance takes it.

use serde_json::{Value, json};

use super::rules::literal;
use crate::text::schema::{Count, Pattern, Strings};

/// These two replace llguidance's formats, which admit 29 February in every year and a leap second in every minute.
const DATE: &str = concat!(
    "(([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])",
    "-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)",
    "|([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29)",
);
const TIME: &str = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";

/// The other formats that llguidance knows. Any further one is only an annotation, as JSON Schema has it.
const LLGUIDANCE_FORMATS: [&str; 7] = ["duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// A character that stands for itself in a JSON string.
pub(super) const UNESCAPED: &str = r#"[^"\\\x00-\x1F\x7F]"#;
pub(super) const ANY_CHARACTER: &str = "(?s:.)";

/// Where llguidance's own formats cannot be used, these admit the usual values of each.
const HOSTNAME: &str =
    r"[A-Za-z0-9]([A-Za-z0-9-]{0,40}[A-Za-z0-9])?(\.[A-Za-z0-9]([A-Za-z0-9-]{0,40}[A-Za-z0-9])?){0,5}";
const MAILBOX: &str = r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const IPV6: &str =
    "[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}|([0-9a-f]{1,4}(:[0-9a-f]{1,4}){0,3})?::([0-9a-f]{1,4}(:[0-9a-f]{1,4}){0,2})?";
const URI_TEXT: &str = r"([A-Za-z0-9._~:\x2f?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})";
const DURATION: &str = "P[0-9]+[YMWD]|P([0-9]+D)?T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";

/// Pydantic writes the version of a UUID after its name.
fn format_regex(format: &str) -> Option<String> {
    let uuid = |version: &str, variant: &str| {
        let hex = "[0-9a-f]";
        format!("{hex}{{8}}-{hex}{{4}}-{version}{hex}{{3}}-{variant}{hex}{{3}}-{hex}{{12}}")
    };
    match format {
        "date" => Some(DATE.into()),
        "time" => Some(TIME.into()),
        "date-time" => Some(format!("{DATE}T{TIME}")),
        "duration" => Some(DURATION.into()),
        "email" => Some(format!("{MAILBOX}@{HOSTNAME}")),
        "hostname" => Some(HOSTNAME.into()),
        "ipv4" => Some(format!(r"{OCTET}(\.{OCTET}){{3}}")),
        "ipv6" => Some(IPV6.into()),
        "uri" => Some(format!("[a-z][a-z0-9+.-]*:{URI_TEXT}+(#{URI_TEXT}*)?")),
        "uuid" => Some(uuid("[0-9a-f]", "[0-9a-f]")),
        _ => {
            let version = format.strip_prefix("uuid").filter(|version| matches!(version.as_bytes(), [b'1'..=b'8']))?;
            Some(uuid(version, "[89ab]"))
        }
    }
}

/// A schema that llguidance compiles by itself, with JSON's escapes. None if a pattern looks ahead, which that cannot do.
pub(super) fn json_schema(strings: &Strings) -> Option<Value> {
    let mut parts = Vec::new();
    for pattern in &strings.patterns {
        if !pattern.lookaheads.is_empty() {
            return None;
        }
        parts.push(json!({"type": "string", "pattern": pattern.source}));
    }
    for &format in &strings.formats {
        if LLGUIDANCE_FORMATS.contains(&format) {
            parts.push(json!({"type": "string", "format": format}));
        } else if let Some(regex) = format_regex(format) {
            parts.push(json!({"type": "string", "pattern": format!("^{regex}$")}));
        }
    }
    let mut schema = json!({"type": "string", "minLength": strings.length.min});
    if let Some(max) = strings.length.max {
        schema["maxLength"] = max.into();
    }
    if !parts.is_empty() {
        schema["allOf"] = parts.into();
    }
    Some(schema)
}

pub(super) fn is_constrained(strings: &Strings) -> bool {
    let has_format = strings.formats.iter().any(|format| format_regex(format).is_some());
    has_format || !strings.patterns.is_empty() || strings.length.min > 0 || strings.length.max.is_some()
}

/// A terminal's expression for the strings that are not empty and consist of this `character`, which has no escapes.
pub(super) fn unescaped(strings: &Strings, character: &str) -> String {
    let Count { min, max } = strings.length;
    let max = max.map(|max| max.max(1).to_string()).unwrap_or_default();
    let mut conditions = vec![format!("/{character}{{{},{max}}}/", min.max(1))];
    conditions.extend(strings.patterns.iter().map(Pattern::to_lark));
    conditions.extend(strings.formats.iter().filter_map(|format| Some(format!("/{}/", format_regex(format)?))));
    format!("({})", conditions.join(" & "))
}

/// A terminal's expression for any text without this marker.
pub(super) fn without(marker: &str) -> String {
    format!("~(/(?s:.*)/ {} /(?s:.*)/)", literal(marker))
}
