//! Intersects the parts that all apply to one value, and returns the shapes of the values that fit them all.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::cases::Part;
use super::numbers::{self, Numbers};
use super::{Array, Count, Enforced, Explorer, Object, Property, Shape, Strings, Unlisted};

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

/// Keywords that no grammar can enforce: for any value, for arrays and for objects.
const UNENFORCED: [&str; 4] = ["not", "if", "$dynamicRef", "$recursiveRef"];
const UNENFORCED_IN_ARRAYS: [&str; 3] = ["uniqueItems", "contains", "unevaluatedItems"];
const UNENFORCED_IN_OBJECTS: [&str; 5] =
    ["propertyNames", "dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"];

/// No answer is this long, so a maximum above it says nothing.
const UNREACHABLE_COUNT: usize = 1 << 30;

impl<'a> Explorer<'a, '_> {
    /// Gives at most one shape for each type. Booleans are the exception: true and false each have their own.
    pub(super) fn merge(&mut self, parts: &[Part<'a>]) -> Enforced<Vec<Shape<'a>>> {
        self.budget.spend(1 + 2 * parts.len())?;
        let types = self.types(parts);
        let has = |name: &str| types.contains(&name);
        let constants = Vec::from_iter(parts.iter().filter(|part| part.is_constant).map(|part| part.value));
        let mut shapes = Vec::new();
        if has("null") {
            shapes.push(Shape::Constant(Value::Null));
        }
        for value in [true, false] {
            if has("boolean") && constants.iter().all(|&constant| *constant == value) {
                shapes.push(Shape::Constant(value.into()));
            }
        }
        if has("integer") {
            shapes.extend(self.number(parts, &constants, !has("number")));
        }
        if has("string") {
            shapes.extend(self.string(parts, &constants)?);
        }
        if has("array") {
            shapes.extend(self.array(parts)?);
        }
        if has("object") {
            shapes.extend(self.object(parts)?);
        }
        if !shapes.is_empty() {
            self.mark_any_unenforced(parts, &UNENFORCED);
        }
        Ok(shapes)
    }

    /// The types that all parts admit. Where "number" is among them, so is "integer".
    fn types(&mut self, parts: &[Part<'a>]) -> Vec<&'static str> {
        let mut types = Vec::from(TYPES);
        for part in parts {
            let named: Vec<&str> = match (part.value, part.keyword("type")) {
                (constant, _) if part.is_constant => vec![type_of(constant)],
                (Value::Bool(false), _) => Vec::new(),
                (Value::Bool(true) | Value::Object(_), None) => continue,
                (_, Some(Value::Array(names))) if names.len() <= 2 * TYPES.len() => {
                    names.iter().map(|name| name.as_str().unwrap_or_default()).collect()
                }
                (_, Some(name)) => vec![name.as_str().unwrap_or_default()],
                (_, None) => {
                    self.mark_unenforced("a subschema that is neither an object nor a boolean");
                    continue;
                }
            };
            if let Some(unknown) = named.iter().find(|name| !TYPES.contains(name)) {
                self.mark_unenforced(format!("the unknown type \"{unknown:.40}\""));
            }
            types.retain(|name| named.contains(name) || (*name == "integer" && named.contains(&"number")));
        }
        types
    }

    fn number(&mut self, parts: &[Part<'a>], constants: &[&Value], integers_only: bool) -> Option<Shape<'a>> {
        let mut admitted = Numbers::all(integers_only);
        for &part in parts {
            if let Err(what) = admitted.narrow(part) {
                self.mark_unenforced(what);
            }
        }
        let exact: Enforced<Vec<_>> =
            constants.iter().filter_map(|constant| constant.as_number()).map(numbers::exact).collect();
        let exact = match exact {
            Ok(exact) => exact,
            Err(what) => {
                self.mark_unenforced(what);
                Vec::new()
            }
        };
        let Some(first) = exact.first() else { return (!admitted.is_empty()).then_some(Shape::Number(admitted)) };
        let fits = admitted.contains(first) && exact.iter().all(|other| other == first);
        fits.then(|| Shape::Constant(first.clone().into()))
    }

    fn string(&mut self, parts: &[Part<'a>], constants: &[&Value]) -> Enforced<Option<Shape<'a>>> {
        let mut strings = Strings::default();
        for &part in parts {
            strings.declared |= part.keyword("type").is_some();
            strings.length.narrow(self.count(part, "minLength", "maxLength"));
            strings.patterns.extend(self.read_keyword(part, "pattern", Value::as_str));
            strings.formats.extend(self.read_keyword(part, "format", Value::as_str));
        }
        let Some(text) = constants.first().and_then(|constant| constant.as_str()) else {
            return Ok((!strings.length.is_empty()).then_some(Shape::String(strings)));
        };
        self.budget.spend(text.len() / 16)?;
        let mut fits = constants.iter().all(|&other| other == text) && strings.length.contains(text.chars().count());
        for pattern in strings.patterns {
            fits = fits && self.matches(pattern, text)? != Some(false);
        }
        Ok(fits.then(|| Shape::Constant(text.into())))
    }

    fn array(&mut self, parts: &[Part<'a>]) -> Enforced<Option<Shape<'a>>> {
        let mut length = Count::default();
        let mut all_items = Vec::new();
        for &part in parts {
            length.narrow(self.count(part, "minItems", "maxItems"));
            let items = match (part.value, part.keyword("items")) {
                (Value::Array(items), _) if part.is_constant => {
                    length.narrow(Count { min: items.len(), max: Some(items.len()) });
                    Items { part, prefix: items, rest: None }
                }
                // This is how a tuple was written before `prefixItems`.
                (_, Some(Value::Array(prefix))) => Items { part, prefix, rest: part.keyword("additionalItems") },
                (_, rest) => {
                    let prefix = self.read_keyword(part, "prefixItems", Value::as_array).map_or(&[][..], Vec::as_slice);
                    Items { part, prefix, rest }
                }
            };
            all_items.push(items);
        }
        if length.is_empty() {
            return Ok(None);
        }
        self.mark_any_unenforced(parts, &UNENFORCED_IN_ARRAYS);
        let prefix_len = all_items.iter().map(|items| items.prefix.len()).max().unwrap_or(0);
        self.budget.spend((1 + prefix_len) * (1 + parts.len()))?;
        let mut node_at = |index| self.node(all_items.iter().filter_map(|items| items.at(index)).collect());
        let prefix = (0..prefix_len).map(&mut node_at).collect();
        Ok(Some(Shape::Array(Array { prefix, rest: node_at(prefix_len), length })))
    }

    fn object(&mut self, parts: &[Part<'a>]) -> Enforced<Option<Shape<'a>>> {
        let mut size = Count::default();
        let mut names = Vec::new();
        let mut required = Vec::new();
        let mut patterns = Vec::new();
        let keys = |fields: Option<&'a Map<String, Value>>| fields.into_iter().flat_map(Map::keys).map(String::as_str);
        for &part in parts {
            size.narrow(self.count(part, "minProperties", "maxProperties"));
            names.extend(keys(self.read_keyword(part, "properties", Value::as_object)));
            patterns.extend(keys(self.read_keyword(part, "patternProperties", Value::as_object)));
            required.extend(keys(part.value.as_object().filter(|_| part.is_constant)));
            let listed = self.read_keyword(part, "required", Value::as_array).map_or(&[][..], Vec::as_slice);
            self.budget.spend(listed.len())?;
            required.extend(listed.iter().filter_map(Value::as_str));
            self.budget.spend(names.len() + required.len() + patterns.len())?;
        }
        names.extend(&required);
        let required: HashSet<&str> = required.into_iter().collect();
        size.narrow(Count { min: required.len(), max: None });
        if size.is_empty() {
            return Ok(None);
        }
        self.mark_any_unenforced(parts, &UNENFORCED_IN_OBJECTS);

        let mut properties = Vec::new();
        for name in distinct(names) {
            let mut applying = Vec::new();
            for &part in parts {
                applying.extend(self.applying_to(part, name)?);
            }
            properties.push(Property { name, value: self.node(applying), required: required.contains(name) });
        }
        let patterns = distinct(patterns);
        let mut unlisted = Vec::new();
        for pattern in patterns.iter().copied().map(Some).chain([None]) {
            self.budget.spend(parts.len())?;
            let applying = parts.iter().filter_map(|&part| {
                let by_pattern = pattern.and_then(|pattern| part.keyword("patternProperties")?.get(pattern));
                by_pattern.map(|schema| part.subschema(schema)).or_else(|| additional(part))
            });
            unlisted.push(Unlisted { pattern, value: self.node(applying.collect()) });
        }
        Ok(Some(Shape::Object(Object { properties, patterns, unlisted, size })))
    }

    /// The subschemas of `part` that apply to the property with this name.
    fn applying_to(&mut self, part: Part<'a>, name: &str) -> Enforced<Vec<Part<'a>>> {
        self.budget.spend(1 + name.len() / 16)?;
        let listed = match part.is_constant {
            true => part.value.get(name).map(|value| part.constant(value)),
            false => part.value["properties"].get(name).map(|schema| part.subschema(schema)),
        };
        let mut applying = Vec::from_iter(listed);
        for (pattern, schema) in part.keyword("patternProperties").and_then(Value::as_object).into_iter().flatten() {
            match self.matches(pattern, name)? {
                Some(true) => applying.push(part.subschema(schema)),
                Some(false) => {}
                None => return Ok(applying),
            }
        }
        if applying.is_empty() {
            applying.extend(additional(part));
        }
        Ok(applying)
    }

    /// The range that a pair of keywords gives, such as `minItems` and `maxItems`.
    fn count(&mut self, part: Part<'a>, min: &str, max: &str) -> Count {
        let whole = |value: &Value| value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
        Count {
            min: self.read_keyword(part, min, whole).unwrap_or(0.0) as usize,
            max: self.read_keyword(part, max, whole).map(|max| max as usize).filter(|&max| max < UNREACHABLE_COUNT),
        }
    }

    /// A keyword's value, as `read` converts it. If that fails, the keyword is recorded as malformed.
    fn read_keyword<T>(
        &mut self,
        part: Part<'a>,
        keyword: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Option<T> {
        let value = read(part.keyword(keyword)?);
        if value.is_none() {
            self.mark_unenforced(format!("a malformed {keyword}"));
        }
        value
    }

    fn mark_any_unenforced(&mut self, parts: &[Part<'a>], keywords: &[&str]) {
        for &keyword in keywords {
            if parts.iter().filter_map(|part| part.keyword(keyword)).any(|value| !is_vacuous(keyword, value)) {
                self.mark_unenforced(format!("the keyword {keyword}"));
            }
        }
    }
}

/// What one part says of an array's items.
struct Items<'a> {
    part: Part<'a>,
    prefix: &'a [Value],
    rest: Option<&'a Value>,
}

impl<'a> Items<'a> {
    fn at(&self, index: usize) -> Option<Part<'a>> {
        let item = self.prefix.get(index).or(self.rest)?;
        Some(if self.part.is_constant { self.part.constant(item) } else { self.part.subschema(item) })
    }
}

/// The subschema for the properties that `part` has neither a name nor a pattern for. A constant admits none.
fn additional(part: Part) -> Option<Part> {
    match part.is_constant {
        true => Some(Part::nothing()),
        false => part.keyword("additionalProperties").map(|schema| part.subschema(schema)),
    }
}

/// Whether every value fits this keyword. Schema generators write such keywords, as zod does for each record.
fn is_vacuous(keyword: &str, value: &Value) -> bool {
    match keyword {
        "uniqueItems" => *value == false,
        "propertyNames" => value.as_object().is_some_and(|fields| fields.len() == 1 && value["type"] == "string"),
        _ => false,
    }
}

fn distinct(mut names: Vec<&str>) -> Vec<&str> {
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(*name));
    names
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::{Graph, WorkBudget};

    #[test]
    fn entries_of_required_that_are_not_names_count_against_the_budget() {
        // Each of the 3,000 cases looks at all 3,000 entries.
        let schema = json!({"type": "object", "required": vec![0; 3000], "anyOf": vec![json!({}); 3000]});
        let outcome = Graph::of(&schema, &mut WorkBudget::new());
        assert_eq!(outcome.err().as_deref(), Some("a schema this large"));
    }
}
