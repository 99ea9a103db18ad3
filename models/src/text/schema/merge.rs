//! Intersects the parts that all apply to one value, and returns the shapes of the values that fit them all.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::cases::Part;
use super::numbers::{self, Numbers};
use super::pattern::Pattern;
use super::{Array, Count, Enforced, Explorer, Object, Origin, Property, Shape, Strings, Unlisted};

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

/// Keywords that no grammar can enforce: for any value, for arrays and for objects.
const UNENFORCED: [&str; 4] = ["not", "if", "$dynamicRef", "$recursiveRef"];
const UNENFORCED_IN_ARRAYS: [&str; 3] = ["uniqueItems", "contains", "unevaluatedItems"];
const UNENFORCED_IN_OBJECTS: [&str; 4] =
    ["dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"];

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
            self.omit_any(parts, &UNENFORCED);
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
                    self.omit("a subschema that is neither an object nor a boolean", *part);
                    continue;
                }
            };
            if let Some(unknown) = named.iter().find(|name| !TYPES.contains(name)) {
                self.omit(format!("the unknown type \"{unknown:.40}\""), *part);
                continue;
            }
            types.retain(|name| named.contains(name) || (*name == "integer" && named.contains(&"number")));
        }
        types
    }

    fn number(&mut self, parts: &[Part<'a>], constants: &[&Value], integers_only: bool) -> Option<Shape<'a>> {
        let mut admitted = Numbers::all(integers_only);
        for &part in parts {
            if let Err(what) = admitted.narrow(part, self.keeps_details) {
                self.omit(what, part);
            }
        }
        let exact: Enforced<Vec<_>> =
            constants.iter().filter_map(|constant| constant.as_number()).map(numbers::exact).collect();
        let exact = match exact {
            Ok(exact) => exact,
            Err(what) => {
                self.omit(what, parts[0]);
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
        }
        let constant = constants.first().and_then(|constant| constant.as_str());
        // Without a constant, this finds out about the empty string.
        let text = constant.unwrap_or_default();
        self.budget.spend(text.len() / 16)?;
        let mut fits = constants.iter().all(|&other| other == text) && strings.length.contains(text.chars().count());
        for &part in parts {
            if let Some(source) = self.read_keyword(part, "pattern", Value::as_str) {
                self.budget.spend(source.len())?;
                match Pattern::parse(source).filter(|_| self.keeps_details) {
                    Some(pattern) => {
                        fits = fits && self.pattern_matches(&pattern, text)?;
                        strings.patterns.push(pattern);
                    }
                    None => self.omit(format!("the pattern \"{source:.60}\""), part),
                }
            }
            strings.formats.extend(part.keyword("format").and_then(Value::as_str));
        }
        if constant.is_some() {
            return Ok(fits.then(|| Shape::Constant(text.into())));
        }
        strings.admits_empty = fits && strings.formats.is_empty();
        Ok((!strings.length.is_empty()).then_some(Shape::String(strings)))
    }

    /// The strings that `propertyNames` admits, or None if no part has that keyword.
    fn key_shapes(&mut self, parts: &[Part<'a>]) -> Enforced<Option<Vec<Shape<'a>>>> {
        let names =
            Vec::from_iter(parts.iter().filter_map(|part| Some(part.subschema(part.keyword("propertyNames")?))));
        if names.is_empty() {
            return Ok(None);
        }
        let mut shapes = Vec::new();
        for case in self.cases(Vec::new(), &names)? {
            if self.types(&case.parts).contains(&"string") {
                let constants =
                    Vec::from_iter(case.parts.iter().filter(|part| part.is_constant).map(|part| part.value));
                shapes.extend(self.string(&case.parts, &constants)?);
                self.omit_any(&case.parts, &UNENFORCED);
            }
        }
        Ok(Some(shapes))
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
        self.omit_any(parts, &UNENFORCED_IN_ARRAYS);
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
        self.omit_any(parts, &UNENFORCED_IN_OBJECTS);

        let key_shapes = self.key_shapes(parts)?;
        let mut key_constants = Vec::new();
        let mut key_strings = Vec::new();
        let has_any_keys = key_shapes.is_none();
        for shape in key_shapes.into_iter().flatten() {
            match shape {
                Shape::String(strings) => key_strings.push(strings),
                Shape::Constant(Value::String(name)) => key_constants.push(name),
                _ => {}
            }
        }
        let is_free = |keys: &Strings| keys.admits_empty && keys.patterns.is_empty() && keys.length.max.is_none();
        let has_any_keys = has_any_keys || key_strings.iter().any(is_free);
        let has_closed_keys = !has_any_keys && key_strings.is_empty();
        let keys = key_strings.into_iter().next().filter(|_| !has_any_keys);
        if keys.is_some() && !names.is_empty() {
            self.omit_any(parts, &["propertyNames"]);
        }
        let mut names = Vec::from_iter(distinct(names).into_iter().map(str::to_owned));
        let key_set: HashSet<String> = key_constants.iter().cloned().collect();
        let mut listed: HashSet<String> = names.iter().cloned().collect();
        names.extend(key_constants.into_iter().filter(|name| listed.insert(name.clone())));

        let mut properties = Vec::new();
        for name in names {
            let mut applying = Vec::from_iter((has_closed_keys && !key_set.contains(&name)).then(Part::nothing));
            for &part in parts {
                applying.extend(self.applying_to(part, &name)?);
            }
            properties.push(Property { required: required.contains(name.as_str()), name, value: self.node(applying) });
        }
        let mut patterns = distinct(patterns);
        self.budget.spend(patterns.iter().map(|pattern| pattern.len()).sum())?;
        if !patterns.iter().all(|pattern| Pattern::parse(pattern).is_some_and(|pattern| pattern.lookaheads.is_empty()))
        {
            self.omit_any(parts, &["patternProperties"]);
            patterns.clear();
        }
        let mut unlisted = Vec::new();
        for pattern in patterns.iter().copied().map(Some).chain([None]).filter(|_| !has_closed_keys) {
            self.budget.spend(parts.len())?;
            let applying = parts.iter().filter_map(|&part| {
                let by_pattern = pattern.and_then(|pattern| part.keyword("patternProperties")?.get(pattern));
                by_pattern.map(|schema| part.subschema(schema)).or_else(|| additional(part))
            });
            unlisted.push(Unlisted { pattern, value: self.node(applying.collect()) });
        }
        let with_least = parts.iter().find(|part| part.keyword("minProperties").is_some());
        let origin = with_least.map(|part| Origin::of(part.value)).unwrap_or_default();
        Ok(Some(Shape::Object(Object { properties, patterns, unlisted, keys, size, origin })))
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
            self.omit(format!("a malformed {keyword}"), part);
        }
        value
    }

    fn omit_any(&mut self, parts: &[Part<'a>], keywords: &[&str]) {
        for &keyword in keywords {
            for &part in parts {
                // `uniqueItems: false` asks for nothing.
                if part.keyword(keyword).is_some_and(|value| keyword != "uniqueItems" || *value != false) {
                    self.omit(format!("the keyword {keyword}"), part);
                }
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
        let outcome = Graph::of(&schema, &mut WorkBudget::new(), true, &mut Default::default());
        assert_eq!(outcome.err().as_deref(), Some("a schema this large"));
    }
}
