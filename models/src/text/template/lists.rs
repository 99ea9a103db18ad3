//! Lists that a template changes in place, as Kimi's does with `ids.append(id)` and `ids.pop(0)`. Those of minijinja cannot
//! be changed, so such a template's empty lists become these.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use minijinja::value::{Enumerator, Object, ObjectRepr};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use regex_automata::meta::Regex;

const CONSTRUCTOR: &str = "changeable_list";

#[derive(Debug, Default)]
struct List(Mutex<VecDeque<Value>>);

impl List {
    fn items(&self) -> MutexGuard<'_, VecDeque<Value>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.items().get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.items().len())
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, arguments: &[Value]) -> Result<Value, Error> {
        let out_of_range = || Error::new(ErrorKind::InvalidOperation, "pop is out of range");
        match (method, arguments) {
            ("append", [item]) => {
                // A copy, so that no list can come to hold itself.
                let copy = super::python::deep_copy(item)?;
                self.items().push_back(copy);
                Ok(Value::from(()))
            }
            ("pop", []) => self.items().pop_back().ok_or_else(out_of_range),
            ("pop", [index]) => index.as_usize().and_then(|index| self.items().remove(index)).ok_or_else(out_of_range),
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}

pub fn install(environment: &mut Environment) {
    environment.add_function(CONSTRUCTOR, || Value::from_object(List::default()));
}

/// Replaces the `[]` that a `set` tag assigns, in a template that appends.
pub fn rewrite(source: String) -> String {
    if !source.contains(".append(") {
        return source;
    }
    let tags = Regex::new(r"\{%[-+]?\s*set\s[^%]*%\}").expect("the expression is valid");
    let mut rewritten = String::new();
    let mut done = 0;
    for tag in tags.find_iter(&source) {
        let call = format!("={CONSTRUCTOR}()");
        rewritten += &source[done..tag.start()];
        rewritten += &source[tag.range()].replace("= []", &call).replace("=[]", &call);
        done = tag.end();
    }
    rewritten + &source[done..]
}
