//! The keywords of a schema that its grammar leaves out.

use serde_json::Value;

/// Further ones are left out too, but not named.
const MAX_NAMED: usize = 8;
const MAX_PATH_CHARS: usize = 200;

/// A subschema, known by its address. Its path is worked out only if it has to be named.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::text) struct Origin(usize);

impl Origin {
    pub fn of(subschema: &Value) -> Origin {
        Origin(std::ptr::from_ref(subschema).addr())
    }

    /// Its JSON pointer within `schema`.
    fn path_in(self, schema: &Value) -> Option<String> {
        match schema {
            _ if Origin::of(schema) == self => Some(String::new()),
            Value::Object(fields) => fields.iter().find_map(|(key, field)| {
                let rest = self.path_in(field)?;
                Some(format!("/{}{rest}", key.replace('~', "~0").replace('/', "~1")))
            }),
            Value::Array(items) => {
                items.iter().enumerate().find_map(|(index, item)| Some(format!("/{index}{}", self.path_in(item)?)))
            }
            _ => None,
        }
    }
}

#[derive(Default)]
pub(in crate::text) struct Omissions(Vec<(String, Origin)>);

impl Omissions {
    /// `what` is a phrase that names the keyword.
    pub fn add(&mut self, what: impl Into<String>, origin: Origin) {
        let omission = (what.into(), origin);
        if self.0.len() < MAX_NAMED && !self.0.contains(&omission) {
            self.0.push(omission);
        }
    }

    /// A phrase for each, with its path.
    pub fn describe(&self, schema: &Value) -> Vec<String> {
        let describe = |(what, origin): &(String, Origin)| {
            format!("{what} at #{:.MAX_PATH_CHARS$}", origin.path_in(schema).unwrap_or_default())
        };
        self.0.iter().map(describe).collect()
    }
}
