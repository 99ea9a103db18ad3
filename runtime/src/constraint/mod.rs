//! Keeps an answer inside a grammar. llguidance tells which tokens may come next.

mod gbnf;
mod time_limit;

use std::fmt::Display;
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use tallow_models::text::{AnswerGrammar, Text};

use self::time_limit::{OutOfTime, TimeLimit};
use crate::{Error, Format, Result};

const LONGEST_GRAMMAR: usize = 1 << 20;
/// The compiler recurses through references, of which a grammar that long can chain tens of thousands.
const STACK_BYTES: usize = 512 << 20;
/// How much larger than its text a compiled grammar is taken to be.
const GROWTH: usize = 32;
const LONGEST_CAUSE: usize = 400;
const TOO_SLOW: &str = "the format cannot be enforced: its grammar takes too long for each token. Make it less ambiguous, \
                        and repeat with * or + in place of recursion.";

fn refusal(what: &str, cause: impl Display) -> Error {
    let cause = cause.to_string();
    let cause: String =
        cause.lines().find(|line| !line.is_empty()).unwrap_or_default().chars().take(LONGEST_CAUSE).collect();
    Error::Invalid(format!("{what} cannot be enforced: {cause}. Simplify it."))
}

/// A Lark expression for a format, and the rules that it refers to besides those of `grammar`.
pub(crate) fn spell(grammar: &mut AnswerGrammar, format: &Format) -> Result<(String, String)> {
    match format {
        Format::Json(schema) if schema.is_object() || schema.is_boolean() => {
            let answer = grammar
                .json(schema)
                .map_err(|what| Error::Invalid(format!("{what} cannot be enforced. Simplify the schema.")))?;
            Ok((answer, String::new()))
        }
        Format::Json(_) => Err(refusal("the schema", "it is not a JSON object")),
        Format::Grammar(source) if source.len() > LONGEST_GRAMMAR => Err(refusal("the grammar", "it is over 1 MiB")),
        Format::Grammar(source) => gbnf::to_lark(source).map_err(|cause| refusal("the grammar", cause)),
    }
}

/// A vocabulary, indexed for grammars.
pub(crate) struct Compiler {
    factory: ParserFactory,
    vocabulary: usize,
    /// The last grammar, which the turns of an agent all have.
    last: Mutex<Option<(String, Matcher)>>,
}

impl Compiler {
    pub fn new(text: &Text, vocabulary: usize) -> Result<Compiler> {
        // No text can match a token that has this byte first.
        let bytes = |id| match text.token_bytes(id) {
            own if text.is_control(id) || own.is_empty() => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{id}>").as_bytes()].concat()
            }
            own => own.to_vec(),
        };
        let ends = Vec::from_iter(text.ends().iter().copied().filter(|&end| (end as usize) < vocabulary));
        let &end = ends.first().ok_or_else(|| refusal("a format", "the model has no token that ends a turn"))?;
        let trie =
            TokTrie::from(&TokRxInfo::new(vocabulary as u32, end), &Vec::from_iter((0..vocabulary as u32).map(bytes)));
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|cause| refusal("a format", cause))?;
        let limits = factory.quiet().limits_mut();
        // Each optional property of an object takes a few items.
        (limits.verbose_errors, limits.max_items_in_row) = (false, 20_000);
        Ok(Compiler { factory, vocabulary, last: Mutex::default() })
    }

    /// `what` is what an error calls the grammar.
    pub fn compile(&self, lark: String, what: &str) -> Result<Constraint> {
        if lark.len() > AnswerGrammar::MOST_BYTES {
            return Err(refusal(what, format_args!("it is over {} MiB", AnswerGrammar::MOST_BYTES >> 20)));
        }
        let last = || self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let start = |matcher: &Matcher| Constraint::new(matcher, self.vocabulary, GROWTH * lark.len());
        if let Some((_, matcher)) = last().as_ref().filter(|last| last.0 == lark) {
            return start(matcher);
        }
        let compile = || {
            let mut matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(lark.clone())));
            let first = matcher.compute_mask_or_eos().err().map(|cause| cause.to_string());
            first.into_iter().chain(matcher.grammar_warnings()).next().map_or(Ok(matcher), Err)
        };
        let matcher = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(|cause| cause.to_string())?.join().map_err(|_| "its compiler failed")?
        });
        let matcher = matcher.map_err(|cause| refusal(what, cause))?;
        let constraint = start(&matcher);
        *last() = Some((lark, matcher));
        constraint
    }
}

/// One answer's way through its grammar.
pub(crate) struct Constraint {
    matcher: Matcher,
    time_limit: TimeLimit,
    vocabulary: usize,
    masked: Vec<f32>,
    /// A guess at the memory that it holds.
    pub bytes: usize,
}

impl Constraint {
    fn new(matcher: &Matcher, vocabulary: usize, bytes: usize) -> Result<Constraint> {
        let matcher = matcher.deep_clone().into_cancellable();
        let time_limit = TimeLimit::new(matcher.cancellation_handle().unwrap_or_default(), vocabulary)
            .map_err(|cause| Error::Engine(format!("cannot start the thread that watches grammars: {cause}.")))?;
        Ok(Constraint { matcher, time_limit, vocabulary, masked: Vec::new(), bytes })
    }

    /// Another answer's way through the same grammar, from the same place.
    pub fn fork(&self) -> Result<Constraint> {
        Constraint::new(&self.matcher, self.vocabulary, self.bytes)
    }

    /// Runs a call of the parser within the stream's time limit.
    fn parse<T, E: Display>(&mut self, call: impl FnOnce(&mut Matcher) -> Result<T, E>) -> Result<T> {
        match self.time_limit.spend(|| call(&mut self.matcher)) {
            Ok(result) => result.map_err(|cause| refusal("the format", cause)),
            Err(OutOfTime) => Err(Error::Invalid(TOO_SLOW.into())),
        }
    }

    /// Has `pick` choose among the tokens that may come next, and moves on by that token.
    pub fn pick(&mut self, logits: &[f32], pick: impl FnOnce(&mut [f32]) -> u32) -> Result<u32> {
        self.time_limit.begin_token();
        let allowed = self.parse(Matcher::compute_mask_or_eos)?;
        self.masked.clear();
        self.masked.resize(logits.len(), f32::NEG_INFINITY);
        allowed.iter_set_entries(|id| self.masked[id] = logits[id]);
        // Biases may have banned all that is allowed. The grammar comes first.
        let picked = Some(pick(&mut self.masked)).filter(|&id| allowed.is_allowed(id));
        let id = picked
            .or(allowed.first_bit_set().map(|id| id as u32))
            .ok_or_else(|| refusal("the format", "no token fits"))?;
        if !self.matcher.is_stopped() {
            self.parse(|matcher| matcher.consume_token(id))?;
        }
        Ok(id)
    }
}
