//! Works out which values a JSON schema admits, as a graph of plain shapes that a grammar can spell.
//!
//! llguidance has its own compiler for schemas, which is still used for strings and `multipleOf`. The rest is done here
//! for two reasons. That compiler holds numbers as floats and lets some values past their bounds. It also writes only
//! JSON, while some models write the arguments of a tool call in a syntax of their own.
//!
//! A *node* of the graph is a list of subschemas that all apply to one value. `cases.rs` follows their references and
//! choices, and `merge.rs` makes shapes of each case. The items and properties of a shape are nodes again. A list that
//! comes up twice is the same node, so a recursive schema gives a finite graph.

mod cases;
mod merge;
mod numbers;
mod omissions;
mod pattern;
mod references;

use std::collections::HashMap;

use cases::Part;
pub(super) use numbers::{NumberGrammar, Numbers};
pub(super) use omissions::{Omissions, Origin};
pub(super) use pattern::{Pattern, search_regex};
use serde_json::Value;

/// An error is a phrase that names what cannot be enforced.
pub(super) type Enforced<T> = Result<T, String>;

/// An index into a graph's nodes.
pub(super) type Node = usize;

/// Values of one type.
pub(super) enum Shape<'a> {
    /// Exactly this null, boolean, number or string.
    Constant(Value),
    Number(Numbers),
    String(Strings<'a>),
    Array(Array),
    Object(Object<'a>),
}

#[derive(Default)]
pub(super) struct Strings<'a> {
    /// Whether a `type` asks for strings. Otherwise they are admitted only because nothing rules them out.
    pub declared: bool,
    pub length: Count,
    pub patterns: Vec<Pattern<'a>>,
    pub formats: Vec<&'a str>,
    /// Whether the empty string is surely among them.
    pub admits_empty: bool,
}

pub(super) struct Array {
    pub prefix: Vec<Node>,
    /// Each item after the prefix.
    pub rest: Node,
    pub length: Count,
}

pub(super) struct Object<'a> {
    /// Those that the schema names, in its order.
    pub properties: Vec<Property>,
    /// The keys of `patternProperties`.
    pub patterns: Vec<&'a str>,
    /// The properties whose names the answer chooses.
    pub unlisted: Vec<Unlisted<'a>>,
    /// What `propertyNames` asks of those names.
    pub keys: Option<Strings<'a>>,
    pub size: Count,
    /// The subschema that asks for the least size.
    pub origin: Origin,
}

pub(super) struct Property {
    pub name: String,
    pub value: Node,
    pub required: bool,
}

pub(super) struct Unlisted<'a> {
    /// The one of the object's patterns that the name matches, if any.
    pub pattern: Option<&'a str>,
    pub value: Node,
}

/// How many characters, items or properties there may be.
#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub min: usize,
    pub max: Option<usize>,
}

impl Count {
    pub fn contains(self, count: usize) -> bool {
        self.min <= count && self.max.is_none_or(|max| count <= max)
    }

    fn is_empty(self) -> bool {
        !self.contains(self.min)
    }

    fn narrow(&mut self, other: Count) {
        self.min = self.min.max(other.min);
        self.max = self.max.into_iter().chain(other.max).min();
    }
}

/// The work that the schemas of one request may still take. Choices multiply, so a short schema can have very many
/// cases.
pub(super) struct WorkBudget(usize);

impl WorkBudget {
    pub fn new() -> WorkBudget {
        WorkBudget(4_000_000)
    }

    /// A unit is about one subschema looked at, or one pointer copied.
    fn spend(&mut self, units: usize) -> Enforced<()> {
        self.0 = self.0.saturating_sub(units);
        if self.0 == 0 { Err("a schema this large".into()) } else { Ok(()) }
    }
}

/// Finds the shapes of a schema's nodes, one node at a time.
pub(super) struct Explorer<'a, 'w> {
    root: &'a Value,
    budget: &'w mut WorkBudget,
    /// The parts that apply to each node.
    nodes: Vec<Vec<Part<'a>>>,
    node_by_parts: HashMap<Vec<Part<'a>>, Node>,
    /// The subschemas that have an `$id` or an `$anchor`, once a reference has needed them.
    named: Option<Vec<Part<'a>>>,
    /// The patterns that have been compiled, with None for one that does not compile.
    regexes: HashMap<String, Option<regex_automata::meta::Regex>>,
    /// Whether `pattern` and `multipleOf` are kept.
    keeps_details: bool,
    /// The keywords that cannot be enforced. With any, the shapes admit more than the schema.
    omissions: Omissions,
}

/// The node of the whole schema.
pub(super) const ROOT: Node = 0;

impl<'a, 'w> Explorer<'a, 'w> {
    pub fn new(root: &'a Value, budget: &'w mut WorkBudget) -> Self {
        let mut explorer = Explorer {
            root,
            budget,
            nodes: Vec::new(),
            node_by_parts: HashMap::new(),
            named: None,
            regexes: HashMap::new(),
            keeps_details: true,
            omissions: Omissions::default(),
        };
        explorer.node(vec![Part::root(root)]);
        explorer
    }

    /// A value fits the node if it has one of these shapes.
    fn shapes(&mut self, node: Node) -> Enforced<Vec<Shape<'a>>> {
        let mut shapes = Vec::new();
        for case in self.cases(Vec::new(), &self.nodes[node].clone())? {
            let merged = self.merge(&case.parts)?;
            if !merged.is_empty()
                && let Some(owner) = self.overlapping_one_of(&case)?
            {
                self.omit("a oneOf whose branches may overlap", owner);
            }
            shapes.extend(merged);
        }
        Ok(shapes)
    }

    /// Shapes that admit every value of the node, and other values too where a keyword cannot be enforced.
    pub fn loose_shapes(&mut self, node: Node) -> Enforced<Vec<Shape<'a>>> {
        let mut shapes = Vec::new();
        for case in self.cases(Vec::new(), &self.nodes[node].clone())? {
            shapes.extend(self.merge(&case.parts)?);
        }
        Ok(shapes)
    }

    /// The node for these parts, which is added if it is new.
    fn node(&mut self, parts: Vec<Part<'a>>) -> Node {
        let parts = cases::without_repeats(parts);
        if let Some(&node) = self.node_by_parts.get(&parts) {
            return node;
        }
        self.node_by_parts.insert(parts.clone(), self.nodes.len());
        self.nodes.push(parts);
        self.nodes.len() - 1
    }

    /// Records something that cannot be enforced. Exploring goes on as if the schema did not have it.
    fn omit(&mut self, what: impl Into<String>, part: Part) {
        self.omissions.add(what, Origin::of(part.value));
    }
}

/// The shapes of all nodes. Some finite value has each of them, so an answer that has begun one can also end.
pub(super) struct Graph<'a> {
    shapes: Vec<Vec<Shape<'a>>>,
}

impl<'a> Graph<'a> {
    /// Without `keeps_details`, it leaves out `pattern` and `multipleOf`.
    pub fn of(
        schema: &'a Value,
        budget: &mut WorkBudget,
        keeps_details: bool,
        omissions: &mut Omissions,
    ) -> Enforced<Graph<'a>> {
        let mut explorer = Explorer { keeps_details, ..Explorer::new(schema, budget) };
        let mut shapes: Vec<Vec<Shape>> = Vec::new();
        // Comparing the branches of a oneOf makes nodes too, which no shape leads to.
        let mut visited = Vec::new();
        let mut pending = vec![ROOT];
        while let Some(node) = pending.pop() {
            visited.resize(explorer.nodes.len(), false);
            if visited[node] {
                continue;
            }
            visited[node] = true;
            let node_shapes = explorer.shapes(node)?;
            pending.extend(node_shapes.iter().flat_map(Shape::children));
            shapes.resize_with(explorer.nodes.len(), Vec::new);
            shapes[node] = node_shapes;
        }
        *omissions = explorer.omissions;
        let has_value = nodes_with_a_value(&shapes, budget)?;
        if !has_value[ROOT] {
            return Err("a schema that no value fits".into());
        }
        for node_shapes in &mut shapes {
            node_shapes.retain(|shape| shape.has_value(&has_value));
        }
        Ok(Graph { shapes })
    }

    /// There are none if no value fits the node.
    pub fn shapes(&self, node: Node) -> &[Shape<'a>] {
        &self.shapes[node]
    }
}

/// Finds the nodes that some finite value fits, as a least fixed point. It starts from none, so a node that can only
/// contain itself is never marked.
fn nodes_with_a_value(shapes: &[Vec<Shape>], budget: &mut WorkBudget) -> Enforced<Vec<bool>> {
    let mut has_value = vec![false; shapes.len()];
    let mut found_more = true;
    while found_more {
        found_more = false;
        budget.spend(shapes.len())?;
        // A node mostly comes before its children, so going backwards takes few rounds.
        for (node, node_shapes) in shapes.iter().enumerate().rev() {
            if has_value[node] {
                continue;
            }
            budget.spend(node_shapes.iter().map(|shape| shape.children().len()).sum())?;
            has_value[node] = node_shapes.iter().any(|shape| shape.has_value(&has_value));
            found_more |= has_value[node];
        }
    }
    Ok(has_value)
}

impl Shape<'_> {
    fn children(&self) -> Vec<Node> {
        match self {
            Shape::Array(array) => array.prefix.iter().copied().chain([array.rest]).collect(),
            Shape::Object(object) => {
                let listed = object.properties.iter().map(|property| property.value);
                listed.chain(object.unlisted.iter().map(|unlisted| unlisted.value)).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The nodes of the items or properties that every value of this shape must have.
    fn required_children(&self) -> Vec<Node> {
        match self {
            Shape::Array(array) => self.children().into_iter().take(array.length.min).collect(),
            Shape::Object(object) => {
                let required = object.properties.iter().filter(|property| property.required);
                required.map(|property| property.value).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether some value has this shape, given which `nodes` have a value.
    fn has_value(&self, nodes: &[bool]) -> bool {
        if let Shape::Object(object) = self {
            let listed = object.properties.iter().filter(|property| nodes[property.value]).count();
            let takes_more = object.unlisted.iter().any(|unlisted| nodes[unlisted.value]);
            if listed < object.size.min && !takes_more {
                return false;
            }
        }
        self.required_children().into_iter().all(|child| nodes[child])
    }
}
