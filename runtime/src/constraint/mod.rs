//! Constrained decoding: keeps an answer inside a grammar. Every format is translated to Lark, the grammar language of
//! llguidance, which then tells which tokens may come next.

mod gbnf;
mod time_limit;
mod validation;

use std::fmt::Display;
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use tallow_models::text::{AnswerGrammar, Text};

use self::time_limit::{OutOfTime, TimeLimit};
pub(crate) use self::validation::Validator;
use crate::{Error, Format, Result};

const MAX_GBNF_BYTES: usize = 1 << 20;
/// The compiler recurses through references, of which a grammar that long can chain tens of thousands.
const STACK_BYTES: usize = 512 << 20;
/// An estimate of a compiled grammar's memory, for each byte of its text.
const COMPILED_BYTES_PER_BYTE: usize = 32;
/// An error quotes at most this much of its cause's first line.
const MAX_CAUSE_CHARS: usize = 400;
const TOO_SLOW: &str = "the format cannot be enforced: its grammar takes too long for each token. Make it less \
                        ambiguous, and repeat with * or + in place of recursion.";

fn unenforceable(what: &str, cause: impl Display) -> Error {
    let cause = cause.to_string();
    let first_line = cause.lines().find(|line| !line.is_empty()).unwrap_or_default();
    let cause: String = first_line.chars().take(MAX_CAUSE_CHARS).collect();
    Error::Invalid(format!("{what} cannot be enforced: {cause}. Simplify it."))
}

/// A part of a Lark grammar.
#[derive(Debug, PartialEq)]
pub(crate) struct LarkFragment {
    pub expression: String,
    /// The rules that the expression refers to, which have to be appended to the whole grammar.
    pub rules: String,
}

/// Translates a format to Lark. A JSON schema's rules are added to `grammar`, and a GBNF grammar's are returned.
pub(crate) fn format_to_lark(grammar: &mut AnswerGrammar, format: &Format, strict: bool) -> Result<LarkFragment> {
    match format {
        Format::Json(schema) if schema.is_object() || schema.is_boolean() => {
            let expression = grammar
                .json(schema, strict)
                .map_err(|what| Error::Invalid(format!("{what} cannot be enforced. Simplify the schema.")))?;
            Ok(LarkFragment { expression, rules: String::new() })
        }
        Format::Json(_) => Err(unenforceable("the schema", "it is not a JSON object")),
        Format::Grammar(source) if source.len() > MAX_GBNF_BYTES => {
            Err(unenforceable("the grammar", "it is over 1 MiB"))
        }
        Format::Grammar(source) => gbnf::to_lark(source).map_err(|cause| unenforceable("the grammar", cause)),
        Format::Regex(pattern) => Ok(LarkFragment { expression: regex_literal(pattern)?, rules: String::new() }),
    }
}

/// A pattern between slashes. Slashes and control characters in it are written by number, so that none ends the literal.
fn regex_literal(pattern: &str) -> Result<String> {
    let mut literal = String::new();
    let mut chars = pattern.chars();
    while let Some(mut next) = chars.next() {
        let is_escaped = next == '\\';
        if is_escaped {
            next = chars.next().ok_or_else(|| unenforceable("the pattern", "it ends with a backslash"))?;
        }
        if next == '/' || next.is_ascii_control() {
            literal += &format!("\\x{:02x}", u32::from(next));
            continue;
        }
        if is_escaped {
            literal.push('\\');
        }
        literal.push(next);
    }
    Ok(format!("/({literal})/"))
}

/// Compiles grammars for one model, whose vocabulary it has indexed.
pub(crate) struct Compiler {
    factory: ParserFactory,
    vocabulary: usize,
    /// The last grammar is kept, because an agent sends the same one with each of its turns.
    last: Mutex<Option<CompiledGrammar>>,
}

struct CompiledGrammar {
    lark: String,
    /// It stays at the grammar's start. Each constraint works on a copy.
    matcher: Matcher,
}

/// The bytes by which a grammar matches a token. A control token or an empty one begins with a marker that no text can
/// match.
fn bytes_in_grammar(text: &Text, id: u32) -> Vec<u8> {
    let bytes = text.token_bytes(id);
    if text.is_control(id) || bytes.is_empty() {
        [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{id}>").as_bytes()].concat()
    } else {
        bytes.to_vec()
    }
}

impl Compiler {
    pub fn new(text: &Text, vocabulary: usize) -> Result<Compiler> {
        let ends = Vec::from_iter(text.ends().iter().copied().filter(|&end| (end as usize) < vocabulary));
        let &end = ends.first().ok_or_else(|| unenforceable("a format", "the model has no token that ends a turn"))?;
        let token_bytes = (0..vocabulary as u32).map(|id| bytes_in_grammar(text, id));
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, end), &Vec::from_iter(token_bytes));
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|cause| unenforceable("a format", cause))?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        // Each optional property of an object takes a few of the Earley parser's items, so a wide schema needs many.
        limits.max_items_in_row = 20_000;
        Ok(Compiler { factory, vocabulary, last: Mutex::default() })
    }

    /// `what` is what an error calls the grammar.
    pub fn compile(&self, lark: String, what: &str) -> Result<Constraint> {
        if lark.len() > AnswerGrammar::MOST_BYTES {
            return Err(unenforceable(what, format_args!("it is over {} MiB", AnswerGrammar::MOST_BYTES >> 20)));
        }
        let last = || self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let start = |matcher: &Matcher| Constraint::new(matcher, self.vocabulary, COMPILED_BYTES_PER_BYTE * lark.len());
        if let Some(cached) = last().as_ref().filter(|cached| cached.lark == lark) {
            return start(&cached.matcher);
        }
        let matcher = self.build_matcher_on_large_stack(&lark).map_err(|cause| unenforceable(what, cause))?;
        let constraint = start(&matcher);
        *last() = Some(CompiledGrammar { lark, matcher });
        constraint
    }

    fn build_matcher_on_large_stack(&self, lark: &str) -> Result<Matcher, String> {
        std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
            let thread = builder.spawn_scoped(scope, || self.build_matcher(lark)).map_err(|cause| cause.to_string())?;
            thread.join().map_err(|_| "its compiler failed")?
        })
    }

    /// It computes the first mask, so that a bad grammar fails here and not in a step. A warning is an error too.
    fn build_matcher(&self, lark: &str) -> Result<Matcher, String> {
        let parser = self.factory.create_parser(TopLevelGrammar::from_lark(lark.to_owned()));
        let mut matcher = Matcher::new(parser);
        matcher.compute_mask_or_eos().map_err(|cause| cause.to_string())?;
        match matcher.grammar_warnings().into_iter().next() {
            Some(warning) => Err(warning),
            None => Ok(matcher),
        }
    }
}

/// The parser state of one answer in its grammar.
pub(crate) struct Constraint {
    matcher: Matcher,
    time_limit: TimeLimit,
    vocabulary: usize,
    /// A buffer for the logits, with those of the forbidden tokens at negative infinity.
    masked: Vec<f32>,
    /// An estimate of the memory that it holds.
    pub bytes: usize,
}

impl Constraint {
    fn new(matcher: &Matcher, vocabulary: usize, bytes: usize) -> Result<Constraint> {
        let matcher = matcher.deep_clone().into_cancellable();
        let time_limit = TimeLimit::new(matcher.cancellation_handle().unwrap_or_default(), vocabulary)
            .map_err(|cause| Error::Engine(format!("cannot start the thread that watches grammars: {cause}.")))?;
        Ok(Constraint { matcher, time_limit, vocabulary, masked: Vec::new(), bytes })
    }

    /// An independent copy for another answer, at the same place in the grammar and with a time limit of its own.
    pub fn fork(&self) -> Result<Constraint> {
        Constraint::new(&self.matcher, self.vocabulary, self.bytes)
    }

    /// Runs a call of the parser within the stream's time limit.
    fn parse<T, E: Display>(&mut self, call: impl FnOnce(&mut Matcher) -> Result<T, E>) -> Result<T> {
        match self.time_limit.spend(|| call(&mut self.matcher)) {
            Ok(result) => result.map_err(|cause| unenforceable("the format", cause)),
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
        let mut id = pick(&mut self.masked);
        if !allowed.is_allowed(id) {
            // Logit biases may have banned every allowed token. The grammar overrules them.
            id = allowed.first_bit_set().ok_or_else(|| unenforceable("the format", "no token fits"))? as u32;
        }
        if !self.matcher.is_stopped() {
            self.parse(|matcher| matcher.consume_token(id))?;
        }
        Ok(id)
    }
}
