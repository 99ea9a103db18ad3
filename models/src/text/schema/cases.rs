//! Follows `$ref` and `allOf`, and splits a schema into one case for each way through its `anyOf`, `oneOf` and `enum`.

use std::collections::HashSet;
use std::hash::{Hash, Hasher};

use serde_json::Value;

use super::{Enforced, Explorer, Shape};

/// The most references and choices that may follow one another without an item or a property in between.
const MAX_CHAIN_LEN: usize = 128;
/// How many levels of required properties and items are searched for what tells two branches of a `oneOf` apart.
const DISCRIMINATOR_DEPTH: usize = 4;

/// A subschema, or a value that `const` or `enum` gives. Two are equal if they are the same place in the schema.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub value: &'a Value,
    pub is_constant: bool,
    /// What `#` means in its references: the nearest subschema around it that has an `$id`, or else the whole schema.
    pub document: &'a Value,
}

impl<'a> Part<'a> {
    pub fn root(value: &'a Value) -> Part<'a> {
        Part { value, is_constant: false, document: value }
    }

    /// The part that admits no value.
    pub fn nothing() -> Part<'a> {
        static FALSE: Value = Value::Bool(false);
        Part::root(&FALSE)
    }

    pub fn subschema(self, value: &'a Value) -> Part<'a> {
        let is_document = value["$id"].as_str().is_some_and(|id| !id.starts_with('#'));
        Part { value, is_constant: false, document: if is_document { value } else { self.document } }
    }

    pub fn constant(self, value: &'a Value) -> Part<'a> {
        Part { value, is_constant: true, ..self }
    }

    /// Some clients write null for a keyword that they leave unset.
    pub fn keyword(self, name: &str) -> Option<&'a Value> {
        self.value.get(name).filter(|value| !self.is_constant && !value.is_null())
    }
}

impl PartialEq for Part<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.value, other.value) && self.is_constant == other.is_constant
    }
}

impl Eq for Part<'_> {}

impl Hash for Part<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.value, state);
    }
}

pub(super) fn without_repeats(mut parts: Vec<Part>) -> Vec<Part> {
    if parts.len() > 1 {
        let mut seen = HashSet::new();
        parts.retain(|part| seen.insert(*part));
    }
    parts
}

/// One way through the choices.
#[derive(Clone)]
pub(super) struct Case<'a> {
    /// All of them apply. Their references and choices have been followed, so only their other keywords still count.
    pub parts: Vec<Part<'a>>,
    one_ofs: Vec<Chosen<'a>>,
    /// A stack of the steps that remain.
    pending: Vec<Step<'a>>,
}

/// The branch that a case takes in a `oneOf`.
#[derive(Clone, Copy)]
struct Chosen<'a> {
    owner: Part<'a>,
    branches: &'a [Value],
    index: usize,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    /// Expands a part's references and choices. `depth` counts those that have led to it.
    Follow { part: Part<'a>, depth: usize },
    /// Adds a part to the case.
    Keep(Part<'a>),
    /// Splits the case into one for each branch.
    Choose { owner: Part<'a>, keyword: &'a str, branches: &'a [Value], depth: usize },
}

impl<'a> Explorer<'a, '_> {
    /// The cases of `parts`, each of which also has the parts in `followed`.
    pub(super) fn cases(&mut self, followed: Vec<Part<'a>>, parts: &[Part<'a>]) -> Enforced<Vec<Case<'a>>> {
        let pending = parts.iter().rev().map(|&part| Step::Follow { part, depth: 0 }).collect();
        let mut open = vec![Case { parts: followed, one_ofs: Vec::new(), pending }];
        let mut finished = Vec::new();
        while let Some(mut case) = open.pop() {
            self.budget.spend(1)?;
            match case.pending.pop() {
                None => {
                    case.parts = without_repeats(case.parts);
                    finished.push(case);
                }
                Some(Step::Keep(part)) => {
                    case.parts.push(part);
                    open.push(case);
                }
                Some(Step::Follow { part, depth }) => {
                    case.pending.extend(self.steps(part, depth + 1)?.into_iter().rev());
                    open.push(case);
                }
                Some(Step::Choose { owner, keyword, branches, depth }) => {
                    for (index, branch) in branches.iter().enumerate().rev() {
                        self.budget.spend(1 + case.parts.len() + case.one_ofs.len() + case.pending.len())?;
                        let mut branch_case = case.clone();
                        branch_case.pending.push(match keyword {
                            "enum" => Step::Keep(owner.constant(branch)),
                            _ => Step::Follow { part: owner.subschema(branch), depth },
                        });
                        if keyword == "oneOf" {
                            branch_case.one_ofs.push(Chosen { owner, branches, index });
                        }
                        open.push(branch_case);
                    }
                }
            }
        }
        Ok(finished)
    }

    /// The steps that expand one part. They are in the order of its keywords, so that an object's properties come in
    /// the order in which the schema has them.
    fn steps(&mut self, part: Part<'a>, depth: usize) -> Enforced<Vec<Step<'a>>> {
        if depth > MAX_CHAIN_LEN {
            return Err("references this deep, or in a circle,".into());
        }
        let mut steps = Vec::new();
        let keywords = part.value.as_object().filter(|_| !part.is_constant);
        for (keyword, value) in keywords.into_iter().flatten() {
            self.budget.spend(1)?;
            match (keyword.as_str(), value) {
                ("const", _) => steps.push(Step::Keep(part.constant(value))),
                (_, Value::Null) => {}
                ("properties", _) => steps.push(Step::Keep(part)),
                ("$ref", Value::String(reference)) => match self.resolve(part, reference)? {
                    Some(target) => steps.push(Step::Follow { part: target, depth }),
                    None => self.omit(format!("the unknown $ref \"{reference:.60}\""), part),
                },
                ("allOf", Value::Array(all)) => {
                    self.budget.spend(all.len())?;
                    steps.extend(all.iter().map(|schema| Step::Follow { part: part.subschema(schema), depth }));
                }
                ("anyOf" | "oneOf" | "enum", Value::Array(branches)) => {
                    steps.push(Step::Choose { owner: part, keyword, branches, depth });
                }
                ("$ref" | "allOf" | "anyOf" | "oneOf" | "enum", _) => self.omit(format!("a malformed {keyword}"), part),
                _ => {}
            }
        }
        if part.keyword("properties").is_none() {
            steps.push(Step::Keep(part));
        }
        Ok(steps)
    }

    /// The part with a `oneOf`, if a value of this case may also fit a branch of it that the case did not take.
    pub(super) fn overlapping_one_of(&mut self, case: &Case<'a>) -> Enforced<Option<Part<'a>>> {
        // Ignoring a keyword here only makes an overlap likelier, so it is nothing to report.
        let omissions = std::mem::take(&mut self.omissions);
        let mut overlapping = None;
        for &Chosen { owner, branches, index } in &case.one_ofs {
            let label = branches[index]["const"].as_str();
            for (other_index, other) in branches.iter().enumerate() {
                self.budget.spend(1)?;
                // Long lists of labelled strings are common, and need no search.
                let differs = label.zip(other["const"].as_str()).is_some_and(|(own, other)| own != other);
                if other_index != index
                    && !differs
                    && overlapping.is_none()
                    && self.may_have_value(case.parts.clone(), &[owner.subschema(other)], 0)?
                {
                    overlapping = Some(owner);
                }
            }
        }
        self.omissions = omissions;
        Ok(overlapping)
    }

    /// Returns false only if it is certain that no value fits all the parts.
    fn may_have_value(&mut self, followed: Vec<Part<'a>>, parts: &[Part<'a>], depth: usize) -> Enforced<bool> {
        for case in self.cases(followed, parts)? {
            for shape in self.merge(&case.parts)? {
                if depth == DISCRIMINATOR_DEPTH || self.children_may_have_values(&shape, depth + 1)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn children_may_have_values(&mut self, shape: &Shape, depth: usize) -> Enforced<bool> {
        let mut children = shape.required_children();
        // A child that both branches constrain has more parts, and is the kind that tells them apart. So it goes first.
        children.sort_by_key(|&child| std::cmp::Reverse(self.nodes[child].len()));
        for child in children {
            if !self.may_have_value(Vec::new(), &self.nodes[child].clone(), depth)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
