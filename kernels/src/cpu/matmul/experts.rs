//! A mixture of experts, as two grouped matmuls that read only the experts that were chosen.
//!
//! Each choice of an expert by a token gets a row. The rows are sorted by expert, so that an expert's inputs are
//! consecutive. A token's results add up from its likeliest expert on, whatever else is in the batch.

use bytemuck::cast_slice_mut;

use super::super::{Kernels, MappedFile, Team};
use super::{Layout, Matrix, Product, TokenGroup};
use crate::ops::{Activation, ExpertBiases, ExpertChoice, Routing};

/// Gated feed-forward blocks. Each matrix is a [stack](Kernels::stacked_layout) with a part for each expert.
/// [`Routing::choose`] explains `biases` and `gains`.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Experts<'a> {
    pub gate: Matrix<'a>,
    pub up: Matrix<'a>,
    pub down: Matrix<'a>,
    pub projection_biases: Option<ExpertBiases<&'a [f32]>>,
    pub activation: Activation,
    pub routing: Routing,
    pub biases: Option<&'a [f32]>,
    pub gains: Option<&'a [f32]>,
    /// The file that the matrices are in, if they may not be in memory.
    pub on_disk: Option<&'a MappedFile>,
}

/// The parts of a mixture's workspace.
struct Workspace<'a> {
    /// The inputs of one grouped matmul, as its kernel reads them.
    prepared: &'a mut [u8],
    /// Each row's input, and later its result.
    rows: &'a mut [f32],
    /// Each row's values between the two matmuls.
    inner: &'a mut [f32],
    /// `[token][choice]`.
    choices: &'a mut [ExpertChoice],
    /// The row of each of those choices.
    row_of: &'a mut [u32],
    /// The rows of each expert.
    groups: &'a mut [TokenGroup],
}

impl<'a> Workspace<'a> {
    /// The floats in each part, in the order of the fields.
    fn lens(routing: Routing, [gate, up, down]: [&Layout; 3], tokens: usize) -> [usize; 6] {
        let rows = tokens * routing.used;
        let prepared_bytes = Layout::prepared_bytes([gate, up], rows).max(Layout::prepared_bytes([down], rows));
        let choices = rows * size_of::<ExpertChoice>() / 4;
        let groups = routing.count * size_of::<TokenGroup>() / 4;
        [prepared_bytes.div_ceil(4), rows * gate.cols, rows * down.cols, choices, rows, groups]
    }

    fn new(lens: [usize; 6], mut floats: &'a mut [f32]) -> Workspace<'a> {
        let [prepared, rows, inner, choices, row_of, groups] =
            lens.map(|len| floats.split_off_mut(..len).expect("the workspace holds its parts"));
        Workspace {
            prepared: cast_slice_mut(prepared),
            rows,
            inner,
            choices: cast_slice_mut(choices),
            row_of: cast_slice_mut(row_of),
            groups: cast_slice_mut(groups),
        }
    }
}

impl Experts<'_> {
    /// The floats of workspace that [`Kernels::experts`] needs with these layouts of gate, up and down.
    pub fn workspace_len(routing: Routing, layouts: [&Layout; 3], tokens: usize) -> usize {
        Workspace::lens(routing, layouts, tokens).iter().sum()
    }
}

/// Gives each choice its row by a counting sort, and returns the groups of the experts that any token chose.
fn sort_by_expert<'a>(choices: &[ExpertChoice], row_of: &mut [u32], groups: &'a mut [TokenGroup]) -> &'a [TokenGroup] {
    for (group, part) in groups.iter_mut().zip(0..) {
        *group = TokenGroup { part, first: 0, len: 0 };
    }
    for (choice, row) in choices.iter().zip(row_of.iter_mut()) {
        let group = &mut groups[choice.expert as usize];
        *row = group.len;
        group.len += 1;
    }
    let mut first = 0;
    for group in groups.iter_mut() {
        group.first = first;
        first += group.len;
    }
    for (choice, row) in choices.iter().zip(row_of) {
        *row += groups[choice.expert as usize].first;
    }
    groups.sort_unstable_by_key(|group| (group.len == 0, group.part));
    &groups[..groups.partition_point(|group| group.len > 0)]
}

/// Asks for exactly the chosen experts, all at once. Page faults would wait for one run at a time, and read its neighbours too.
fn read_ahead(file: &MappedFile, stacks: &[Matrix], chosen: &[TokenGroup]) {
    for group in chosen {
        for Matrix { layout, data } in stacks {
            for run in layout.runs_of(layout.strips_of_part(group.part as usize)) {
                file.read_ahead(&data[run]);
            }
        }
    }
}

impl Kernels {
    /// Writes each token's mixture.
    pub fn experts(
        &self,
        team: &Team,
        x: &[f32],
        scores: &[f32],
        experts: Experts,
        workspace: &mut [f32],
        out: &mut [f32],
    ) {
        let Experts { gate, up, down, projection_biases, activation, routing, biases, gains, on_disk } = experts;
        let Routing { count, used, .. } = routing;
        let width = gate.layout.cols;
        let lens = Workspace::lens(routing, [gate.layout, up.layout, down.layout], x.len() / width);
        let Workspace { prepared, rows, inner, choices, row_of, groups } = Workspace::new(lens, workspace);

        team.for_chunks(choices, used, |token, choices| {
            routing.choose(&scores[token * count..][..count], biases, gains, choices);
        });
        let chosen = sort_by_expert(choices, row_of, groups);
        if let Some(file) = on_disk {
            read_ahead(file, &[gate, up], chosen);
            read_ahead(file, &[down], chosen);
        }
        for (index, &row) in row_of.iter().enumerate() {
            let token = index / used;
            rows[row as usize * width..][..width].copy_from_slice(&x[token * width..][..width]);
        }

        let gated = Product {
            bias: projection_biases.map(|biases| biases.gate),
            activation: Some(activation),
            up: Some(up),
            up_bias: projection_biases.map(|biases| biases.up),
            ..Product::new(gate, inner)
        };
        self.grouped(team, rows, width, prepared, [gated], chosen);
        let results = Product { bias: projection_biases.map(|biases| biases.down), ..Product::new(down, rows) };
        self.grouped(team, inner, down.layout.cols, prepared, [results], chosen);

        team.for_chunks(out, width, |token, out| {
            out.fill(0.0);
            for index in token * used..(token + 1) * used {
                let weight = choices[index].weight;
                let results = &rows[row_of[index] as usize * width..];
                for (out, result) in out.iter_mut().zip(results) {
                    *out += result * weight;
                }
            }
        });
    }
}
