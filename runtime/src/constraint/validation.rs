//! Checks a finished answer against a schema of which its grammar had to leave something out.

use std::thread;

use jsonschema::Draft;
use serde_json::Value;

use crate::{Error, Result};

/// This bounds how deep a chain of references can lead.
const MAX_OBJECTS: usize = 4096;

/// Enough for the longest chain at each level of the deepest answer. Only the pages that are used take memory.
const STACK_BYTES: usize = 256 << 20;

const ANNOTATIONS: [&str; 6] = ["title", "description", "default", "examples", "deprecated", "format"];

/// Takes out what asks nothing of a value, and what the crate would refuse the schema for if a client wrote it oddly:
/// annotations, null for an unset keyword, and draft 3's `required: true`.
fn keep_assertions(schema: &mut Value) {
    let keywords = match schema {
        Value::Object(keywords) => keywords,
        Value::Array(schemas) => return schemas.iter_mut().for_each(keep_assertions),
        _ => return,
    };
    keywords.retain(|keyword, value| match keyword.as_str() {
        "const" => true,
        "required" => value.is_array(),
        other => !value.is_null() && !ANNOTATIONS.contains(&other),
    });
    for (keyword, value) in keywords.iter_mut() {
        match (keyword.as_str(), value) {
            ("const" | "enum", _) => {}
            // The keys of these are names, and not keywords.
            (
                "properties" | "patternProperties" | "$defs" | "definitions" | "dependentSchemas",
                Value::Object(named),
            ) => {
                named.values_mut().for_each(keep_assertions);
            }
            (_, value) => keep_assertions(value),
        }
    }
}

fn count_objects(value: &Value) -> usize {
    match value {
        Value::Object(members) => 1 + members.values().map(count_objects).sum::<usize>(),
        Value::Array(items) => items.iter().map(count_objects).sum(),
        _ => 0,
    }
}

pub(crate) struct Validator {
    schema: Value,
    /// The keywords that an answer may break.
    unenforced: String,
}

impl Validator {
    pub fn new(schema: &Value, unenforced: &[String]) -> Result<Validator> {
        let mut schema = schema.clone();
        schema.as_object_mut().and_then(|keywords| keywords.shift_remove("$schema"));
        keep_assertions(&mut schema);
        let validator = Validator { schema, unenforced: unenforced.join(", or ") };
        if count_objects(&validator.schema) > MAX_OBJECTS {
            let cause = format!("it has {:.200}, and more than {MAX_OBJECTS} objects to check", validator.unenforced);
            return Err(super::unenforceable("the schema", cause));
        }
        // A schema that does not compile is refused before its answer is generated.
        validator.admits(&Value::Null)?;
        Ok(validator)
    }

    /// Clients often name no draft, or another than they follow. So the schema is read as the newest that it fits.
    fn compile(&self) -> Result<jsonschema::Validator> {
        let build = |draft| jsonschema::options().with_draft(draft).build(&self.schema);
        let built = build(Draft::Draft202012)
            .or_else(|cause| build(Draft::Draft7).or_else(|_| build(Draft::Draft4)).or(Err(cause)));
        built.map_err(|cause| super::unenforceable("the schema", cause))
    }

    /// The crate recurses along references when it compiles, validates and drops. So all three run on a large stack.
    fn admits(&self, value: &Value) -> Result<bool> {
        thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(STACK_BYTES);
            let spawned = builder.spawn_scoped(scope, || Ok(self.compile()?.is_valid(value)));
            let handle = spawned.map_err(|cause| super::unenforceable("the schema", cause))?;
            handle.join().map_err(|_| super::unenforceable("the schema", "its validator failed"))?
        })
    }

    /// It does not ask the crate for the fault, because with references that can take exponential time.
    pub fn check(&self, answer: &str) -> Result<()> {
        if let Ok(value) = serde_json::from_str(answer)
            && self.admits(&value)?
        {
            return Ok(());
        }
        Err(Error::BrokeSchema(format!(
            "the answer does not fit its schema: it breaks {}, which no grammar can enforce. Ask again, or simplify the schema.",
            self.unenforced
        )))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::*;

    #[test]
    fn the_longest_chain_of_references_is_followed_at_each_level_of_the_deepest_answer() {
        let links = MAX_OBJECTS / 2 - 2;
        let link = |index: usize| (index.to_string(), json!({"allOf": [{"$ref": format!("#/$defs/{}", index + 1)}]}));
        let mut chain = Map::from_iter((0..links).map(link));
        chain.insert(links.to_string(), json!({"type": "array", "items": {"$ref": "#/$defs/0"}}));
        let validator = Validator::new(&json!({"$defs": chain, "$ref": "#/$defs/0"}), &[]).unwrap();
        let nested = |innermost: &str| format!("{}{innermost}{}", "[".repeat(127), "]".repeat(127));
        assert!(validator.check(&nested("")).is_ok());
        assert!(matches!(validator.check(&nested("1")), Err(Error::BrokeSchema(_))));
    }
}
