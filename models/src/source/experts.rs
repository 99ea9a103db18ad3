//! A layer's experts as GGUF has them: one tensor for each projection, with an axis of experts before its rows.
//! transformers has a tensor for each expert, and either may keep gate and up in one.

use std::collections::BTreeMap;

use super::Tensor;
use crate::error::{Error, Result, quoted};

const EXPERTS: &str = ".experts.";

/// A fused tensor that claims more experts is not split, since each would take a [`Piece`](super::Piece).
const MAX_EXPERTS: usize = 4096;

/// Stacks and splits the experts' tensors, and leaves the others alone. No data is read: only the pieces change.
pub(super) fn stack(tensors: BTreeMap<String, Tensor>) -> Result<BTreeMap<String, Tensor>> {
    let mut stacked = BTreeMap::new();
    // The tensors of single experts, by the name of their stack and then by the expert's index.
    let mut singles = BTreeMap::<String, BTreeMap<usize, Tensor>>::new();
    let is_transposed = are_transposed(&tensors);
    for (name, tensor) in tensors {
        let (layer, rest) = name.split_once(EXPERTS).unwrap_or_default();
        let weight_name = |projection: &str| format!("{layer}{EXPERTS}{projection}.weight");
        if let Some((index, projection)) = rest.split_once('.')
            && let Ok(index) = index.parse()
        {
            singles.entry(format!("{layer}{EXPERTS}{projection}")).or_default().insert(index, tensor);
        } else if let Some(prefix) = name.strip_suffix("gate_up_exps.weight")
            && let Some([gate, up]) = split_gate_up(&tensor)
        {
            stacked.insert(format!("{prefix}gate_exps.weight"), gate);
            stacked.insert(format!("{prefix}up_exps.weight"), up);
        } else if rest == "gate_up_proj" && is_transposed {
            stacked.insert(weight_name(rest), tensor);
        } else if rest == "gate_up_proj"
            && let Some([gate, up]) = split_gate_up(&tensor)
        {
            stacked.insert(weight_name("gate_proj"), gate);
            stacked.insert(weight_name("up_proj"), up);
        } else if rest == "down_proj" {
            stacked.insert(weight_name("down_proj"), tensor);
        } else {
            stacked.insert(name, tensor);
        }
    }
    for (name, experts) in singles {
        let tensor = stack_singles(&name, &experts)?;
        stacked.insert(name, tensor);
    }
    Ok(stacked)
}

/// Whether fused experts have a row for each input, as in Qwen3-VL's files. Their columns cannot be split into pieces.
fn are_transposed(tensors: &BTreeMap<String, Tensor>) -> bool {
    let shape_of =
        |end: &str| tensors.iter().find(|(name, _)| name.ends_with(end)).map(|(_, tensor)| &tensor.shape[..]);
    match (shape_of(".experts.gate_up_proj"), shape_of(".experts.down_proj")) {
        (Some(&[_, _, gate_up_cols]), Some(&[_, down_rows, _])) => gate_up_cols == down_rows.saturating_mul(2),
        _ => false,
    }
}

/// Splits a tensor in which each expert has its gate rows and then its up rows. It returns None for any other shape.
fn split_gate_up(fused: &Tensor) -> Option<[Tensor; 2]> {
    let [count @ 1..=MAX_EXPERTS, rows, cols] = fused.shape[..] else { return None };
    if !rows.is_multiple_of(2) {
        return None;
    }
    Some([0, 1].map(|half| {
        let piece_of = |expert: usize| fused.pieces[0].skipping(fused.format, (2 * expert + half) * (rows / 2) * cols);
        Tensor { pieces: (0..count).map(piece_of).collect(), shape: vec![count, rows / 2, cols], format: fused.format }
    }))
}

/// Makes one tensor of experts that must be numbered from 0 without a gap, and all of one shape and format.
fn stack_singles(name: &str, experts: &BTreeMap<usize, Tensor>) -> Result<Tensor> {
    let first = experts.values().next().expect("each has an expert");
    let mut pieces = Vec::new();
    for (&index, expert) in experts {
        if index != pieces.len() || expert.shape != first.shape || expert.format != first.format {
            let cause = format_args!("an expert of {} is missing, or unlike the others", quoted(name));
            return Err(Error::corrupt(first.path(), cause));
        }
        pieces.push(expert.pieces[0].clone());
    }
    let shape = [&[experts.len()], &first.shape[..]].concat();
    Ok(Tensor { pieces, shape, format: first.format })
}
