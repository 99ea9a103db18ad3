//! Walks over a Go template's syntax tree, and the nodes that are added to it.

use gotmpl::parse::{ActionNode, CommandNode, Expr, ListNode, Node, Number, PipeNode, Pos};

/// The place of a node that is not in the source.
const NOWHERE: Pos = Pos { offset: 0, line: 0 };

fn action(args: Vec<Expr>) -> Node {
    let commands = vec![CommandNode { pos: NOWHERE, args }];
    Node::Action(ActionNode {
        pos: NOWHERE,
        pipe: PipeNode { pos: NOWHERE, decl: Vec::new(), commands, is_assign: false },
    })
}

/// `{{ .name }}`.
pub fn print_field(name: &str) -> Node {
    action(vec![Expr::Field(NOWHERE, vec![name.into()])])
}

fn pipe_of(node: &mut Node) -> Option<&mut PipeNode> {
    match node {
        Node::Action(action) => Some(&mut action.pipe),
        Node::If(branch) | Node::Range(branch) | Node::With(branch) => Some(&mut branch.pipe),
        Node::Template(call) => call.pipe.as_mut(),
        _ => None,
    }
}

fn lists_in(node: &mut Node) -> Vec<&mut ListNode> {
    match node {
        Node::List(list) => vec![list],
        Node::If(branch) | Node::Range(branch) | Node::With(branch) => {
            std::iter::once(&mut branch.body).chain(&mut branch.else_body).collect()
        }
        _ => Vec::new(),
    }
}

fn visit_pipe(pipe: &PipeNode, visit: &mut dyn FnMut(&Expr)) {
    for mut expression in pipe.commands.iter().flat_map(|command| &command.args) {
        while let Expr::Chain(_, inner, _) = expression {
            expression = inner;
        }
        visit(expression);
        if let Expr::Pipe(_, inner) = expression {
            visit_pipe(inner, visit);
        }
    }
}

pub fn for_each_expression(list: &mut ListNode, visit: &mut dyn FnMut(&Expr)) {
    for node in &mut list.nodes {
        if let Some(pipe) = pipe_of(node) {
            visit_pipe(pipe, visit);
        }
        for inner in lists_in(node) {
            for_each_expression(inner, visit);
        }
    }
}

/// Removes all that follows the first action with `.Response` in it, and tells whether there is one.
pub fn cut_after_response(list: &mut ListNode) -> bool {
    let last = list.nodes.iter_mut().position(|node| {
        let mut is_cut = false;
        if let Node::Action(action) = node {
            visit_pipe(&action.pipe, &mut |expression| {
                is_cut |=
                    matches!(expression, Expr::Field(_, fields) if fields.iter().any(|field| field == "Response"));
            });
        }
        for inner in lists_in(node) {
            if is_cut {
                inner.nodes.clear();
            } else {
                is_cut = cut_after_response(inner);
            }
        }
        is_cut
    });
    list.nodes.truncate(last.map_or(usize::MAX, |last| last + 1));
    last.is_some()
}

/// Makes each list begin with a call of `spend` for its own size, and pipes each value that is printed through `show`.
pub fn instrument(list: &mut ListNode, spend: &str, show: &str) {
    let mut size = 1;
    for node in &mut list.nodes {
        size += 1;
        if let Some(pipe) = pipe_of(node) {
            visit_pipe(pipe, &mut |_| size += 1);
        }
        if let Node::Action(ActionNode { pipe, .. }) = node
            && pipe.decl.is_empty()
        {
            pipe.commands.push(CommandNode { pos: NOWHERE, args: vec![Expr::Identifier(NOWHERE, show.into())] });
        }
        for inner in lists_in(node) {
            instrument(inner, spend, show);
        }
    }
    let call = vec![Expr::Identifier(NOWHERE, spend.into()), Expr::Number(NOWHERE, Number::Int(size))];
    list.nodes.insert(0, action(call));
}
