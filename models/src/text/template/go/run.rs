//! Executes a Go template, with Ollama's functions and a bound on its work.
//!
//! As for Jinja, a unit of fuel buys a step or a copy of 64 bytes. A list of nodes pays when it is entered, and a function
//! that makes a text pays before it does.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gotmpl::{Template, TemplateError, Value};

use super::values::{self, Values};
use super::{GoTemplate, tree};
use crate::text::template::RenderError;

/// The names under which the template, and its start up to `.Response`, are executed.
pub const WHOLE: &str = "the whole template";
pub const UP_TO_RESPONSE: &str = "the template up to the response";

/// The names of the functions that are added to the tree. No template can spell them.
const SPEND: &str = "spend fuel";
const SHOW: &str = "show a value";

const BYTES_PER_UNIT: usize = 64;
/// The prompt itself costs more, since it is going to be tokenized.
const OUTPUT_BYTES_PER_UNIT: usize = 4;
/// The widest that `gotmpl` pads one verb of `printf`.
const MAX_WIDTH: usize = 1 << 16;
/// Comparing long texts is one step, and a request may bring its own template. So its time is bounded too.
const MAX_TIME: Duration = Duration::from_secs(10);

/// Go's functions that make a text of their arguments.
const PRINTERS: [&str; 6] = ["print", "println", "printf", "html", "js", "urlquery"];
const OTHER_FUNCTIONS: &str = "and or not eq ne lt le gt ge len index slice call json currentDate yesterdayDate \
                               toTypeScriptType";

pub fn is_function(name: &str) -> bool {
    PRINTERS.contains(&name) || OTHER_FUNCTIONS.split(' ').any(|known| known == name)
}

/// An error's text, with the line first if it has one.
pub fn describe(error: &TemplateError) -> String {
    match error {
        TemplateError::Parse { line, message, .. } | TemplateError::Lex { line, message, .. } => {
            format!("line {line}: {message:.200}")
        }
        other => format!("{:.200}", other.to_string()),
    }
}

/// What the functions of one rendering share.
struct Shared {
    values: Values,
    fuel: AtomicU64,
    deadline: Instant,
}

impl Shared {
    fn spend(&self, units: usize) -> gotmpl::Result<()> {
        let left = self.fuel.load(Relaxed).checked_sub(units as u64).filter(|_| Instant::now() < self.deadline);
        self.fuel.store(left.unwrap_or(0), Relaxed);
        left.map(drop).ok_or(TemplateError::RangeIterLimit)
    }

    fn spend_on(&self, text: String) -> gotmpl::Result<Value> {
        self.spend(text.len() / BYTES_PER_UNIT)?;
        Ok(Value::String(text.into()))
    }

    /// Lists and maps become the text that Go would print for them.
    fn show(&self, value: &Value) -> gotmpl::Result<Value> {
        match value {
            Value::List(_) | Value::Map(_) => self.spend_on(self.values.printed(value)),
            other => Ok(other.clone()),
        }
    }

    /// Pays for the longest text that one of [`PRINTERS`] could make, and then has `gotmpl` make it.
    fn print(&self, name: &str, arguments: &[Value]) -> gotmpl::Result<Value> {
        let arguments = arguments.iter().map(|argument| self.show(argument)).collect::<gotmpl::Result<Vec<_>>>()?;
        let mut bytes: usize = arguments.iter().filter_map(Value::len).sum();
        if let ("printf", Some(format)) = (name, arguments.first().and_then(Value::as_str)) {
            // A verb that is more than a letter may pad its argument, or take one a second time.
            let long_verbs = format.split('%').skip(1).filter(|verb| !verb.starts_with(char::is_alphabetic)).count();
            bytes = bytes.saturating_add(long_verbs.saturating_mul(bytes + MAX_WIDTH));
        }
        self.spend(bytes / BYTES_PER_UNIT + arguments.len())?;
        let operands = String::from_iter((0..arguments.len()).map(|index| format!(" (index . {index})")));
        let text = gotmpl::execute(&format!("{{{{{name}{operands}}}}}"), &Value::List(arguments.into()))?;
        Ok(Value::String(text.into()))
    }

    fn slice(&self, arguments: &[Value]) -> gotmpl::Result<Value> {
        let bounds: Option<Vec<i64>> = arguments.iter().skip(1).map(Value::as_int).collect();
        let (Some(whole), Some(bounds)) = (arguments.first(), bounds) else {
            return Err(TemplateError::Exec("slice takes a list or a text, and whole numbers".into()));
        };
        let item_bytes = if let Value::List(_) = whole { size_of::<Value>() } else { 1 };
        self.spend(whole.len().unwrap_or(0) * item_bytes / BYTES_PER_UNIT)?;
        whole.slice(bounds.first().copied(), bounds.get(1).copied())
    }
}

fn date(days_ago: i64) -> gotmpl::Result<Value> {
    let date = jiff::Zoned::now().date().saturating_sub(jiff::Span::new().days(days_ago));
    Ok(values::text(&date.to_string()))
}

fn first(arguments: &[Value]) -> &Value {
    arguments.first().unwrap_or(&Value::Nil)
}

/// The prompt so far. Writing to it takes fuel.
struct Output {
    text: String,
    shared: Arc<Shared>,
}

impl fmt::Write for Output {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.shared.spend(text.len() / OUTPUT_BYTES_PER_UNIT).map_err(|_| fmt::Error)?;
        self.text += text;
        Ok(())
    }
}

/// One rendering, which may be several runs.
pub struct Runner {
    template: Template,
    output: Output,
}

impl Runner {
    pub fn new(parsed: &GoTemplate, values: Values, fuel: u64) -> Runner {
        type Function = fn(&Shared, &[Value]) -> gotmpl::Result<Value>;
        let functions: [(&str, Function); 7] = [
            (SPEND, |shared, arguments| {
                shared.spend(first(arguments).as_int().unwrap_or(0) as usize).map(|()| values::text(""))
            }),
            (SHOW, |shared, arguments| shared.show(first(arguments))),
            ("slice", Shared::slice),
            ("json", |shared, arguments| shared.spend_on(shared.values.json(first(arguments)))),
            ("toTypeScriptType", |shared, arguments| shared.spend_on(values::typescript_type(first(arguments)))),
            ("currentDate", |_, _| date(0)),
            ("yesterdayDate", |_, _| date(1)),
        ];
        let shared = Arc::new(Shared { values, fuel: fuel.into(), deadline: Instant::now() + MAX_TIME });
        let mut template = Template::new("").max_range_iters(fuel);
        for (name, function) in functions {
            let shared = Arc::clone(&shared);
            template = template.func(name, move |arguments| function(&shared, arguments));
        }
        for name in PRINTERS {
            let shared = Arc::clone(&shared);
            template = template.func(name, move |arguments| shared.print(name, arguments));
        }

        let mut up_to_response = parsed.root.clone();
        tree::cut_after_response(&mut up_to_response);
        let defined = parsed.defines.iter().map(|define| (define.name.as_str(), define.body.clone()));
        for (name, mut list) in defined.chain([(WHOLE, parsed.root.clone()), (UP_TO_RESPONSE, up_to_response)]) {
            tree::instrument(&mut list, SPEND, SHOW);
            template = template.add_parse_tree(name, list);
        }
        Runner { template, output: Output { text: String::new(), shared } }
    }

    /// Appends what the tree called `name` makes of `context`.
    pub fn run(&mut self, name: &str, context: &Value) -> Result<(), RenderError> {
        self.template.execute_template_fmt(&mut self.output, name, context).map_err(|error| match error {
            TemplateError::RangeIterLimit | TemplateError::Write => {
                RenderError::Broken("it takes too many steps".into())
            }
            other => RenderError::Broken(describe(&other)),
        })
    }

    pub fn finish(self) -> String {
        self.output.text
    }
}
