//! Checks that each block of a template has its `{{ end }}`, and each `{{ end }}` its block.
//!
//! The `gotmpl` crate lets the source's end close a block, and drops all that follows a stray `{{ end }}`. Go refuses both.
//! They are found by appending an action, and seeing where in the tree that lands.

use gotmpl::parse::{Expr, Node, Parser};

use super::tree;

#[derive(PartialEq)]
enum Balance {
    Even,
    /// A block is still open at the end. It begins on this line.
    Open {
        line: usize,
    },
    Stray,
}

/// None if the source does not parse.
fn balance(source: &str) -> Option<Balance> {
    let probed = format!("{source}\n{{{{ .Probe }}}}");
    let (mut root, mut defines) = Parser::new(&probed, "{{", "}}").and_then(Parser::parse).ok()?;
    let mut has_probe = false;
    let mut find_probe = |expression: &Expr| {
        has_probe |= matches!(expression, Expr::Field(place, _) if place.offset > source.len());
    };
    for list in defines.iter_mut().map(|define| &mut define.body).chain([&mut root]) {
        tree::for_each_expression(list, &mut find_probe);
    }
    Some(match root.nodes.last() {
        _ if !has_probe => Balance::Stray,
        Some(Node::Action(action)) if action.pos.offset > source.len() => Balance::Even,
        Some(Node::If(block) | Node::Range(block) | Node::With(block)) => Balance::Open { line: block.pos.line },
        _ => Balance::Open { line: defines.last().map_or(1, |define| define.pos.line) },
    })
}

/// An error has the line and the cause.
pub fn check(source: &str) -> Result<(), String> {
    match balance(source) {
        None | Some(Balance::Even) => Ok(()),
        Some(Balance::Open { line }) => Err(format!("line {line}: this block has no {{{{ end }}}}")),
        Some(Balance::Stray) => {
            let line_ends = Vec::from_iter(source.match_indices('\n').map(|(end, _)| end));
            let sound_lines = line_ends.partition_point(|&end| balance(&source[..end]) != Some(Balance::Stray));
            Err(format!("line {}: this {{{{ end }}}} or {{{{ else }}}} belongs to no block", sound_lines + 1))
        }
    }
}
