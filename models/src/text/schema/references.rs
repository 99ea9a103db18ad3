//! Finds what a `$ref` refers to, within the schema itself. Nothing is ever fetched.

use serde_json::Value;

use super::cases::Part;
use super::{Enforced, Explorer};

impl<'a> Explorer<'a, '_> {
    /// The subschema that `reference` in the part `from` names, or None if there is no such subschema.
    pub(super) fn resolve(&mut self, from: Part<'a>, reference: &str) -> Enforced<Option<Part<'a>>> {
        self.budget.spend(reference.len() / 16)?;
        let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let document = match address {
            "" => Some(Part::root(from.document)),
            _ => self.find_named(|part| id_of(part).is_some_and(|id| has_address(id, address)))?,
        };
        let Some((document, fragment)) = document.zip(percent_decoded(fragment)) else { return Ok(None) };
        if fragment.is_empty() || fragment.starts_with('/') {
            return Ok(document.value.pointer(&fragment).map(|target| document.subschema(target)));
        }
        self.find_named(|part| {
            // Before `$anchor` there were ids such as "#name".
            let anchor = part.value["$anchor"].as_str().or_else(|| id_of(part)?.strip_prefix('#'));
            anchor == Some(&fragment) && std::ptr::eq(part.document, document.value)
        })
    }

    fn find_named(&mut self, is_wanted: impl Fn(Part<'a>) -> bool) -> Enforced<Option<Part<'a>>> {
        let named = self.named.get_or_insert_with(|| named_parts(self.root));
        self.budget.spend(named.len())?;
        Ok(named.iter().copied().find(|&part| is_wanted(part)))
    }
}

fn id_of<'a>(part: Part<'a>) -> Option<&'a str> {
    part.value["$id"].as_str().or(part.value["id"].as_str())
}

/// Whether the address in a `$ref` names this `$id`. The address may be relative to the id's folder.
fn has_address(id: &str, address: &str) -> bool {
    let folder = id.trim_end_matches('#').strip_suffix(address.trim_start_matches("./"));
    folder.is_some_and(|folder| folder.is_empty() || folder.ends_with('/') || address.starts_with('/'))
}

/// Every subschema that has an id or an anchor.
fn named_parts(root: &Value) -> Vec<Part<'_>> {
    let mut named = Vec::new();
    let mut pending = vec![Part::root(root)];
    while let Some(part) = pending.pop() {
        if id_of(part).is_some() || part.value["$anchor"].is_string() {
            named.push(part);
        }
        match part.value {
            Value::Object(fields) => pending.extend(fields.values().map(|value| part.subschema(value))),
            Value::Array(items) => pending.extend(items.iter().map(|value| part.subschema(value))),
            _ => {}
        }
    }
    named
}

fn percent_decoded(text: &str) -> Option<String> {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next()?);
    for piece in pieces {
        let (code, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(code, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok()
}
