//! A layer's experts as GGUF has them: one tensor for each projection, with an axis of experts before its rows.
//! transformers has a tensor for each expert, and either may keep gate and up in one.

use std::collections::BTreeMap;

use super::Tensor;
use crate::error::{Error, Result, quoted};

const EXPERTS: &str = ".experts.";

pub(super) fn stack(tensors: BTreeMap<String, Tensor>) -> Result<BTreeMap<String, Tensor>> {
    let (mut stacked, mut apart) = (BTreeMap::new(), BTreeMap::<String, BTreeMap<usize, Tensor>>::new());
    for (name, tensor) in tensors {
        let (layer, rest) = name.split_once(EXPERTS).unwrap_or_default();
        let whole = |projection: &str| format!("{layer}{EXPERTS}{projection}.weight");
        let halves = match name.strip_suffix("gate_up_exps.weight") {
            Some(start) => Some(["gate", "up"].map(|projection| format!("{start}{projection}_exps.weight"))),
            None => (rest == "gate_up_proj").then(|| ["gate_proj", "up_proj"].map(whole)),
        };
        if let Some((Ok(expert), rest)) = rest.split_once('.').map(|(index, rest)| (index.parse(), rest)) {
            apart.entry(format!("{layer}{EXPERTS}{rest}")).or_default().insert(expert, tensor);
        } else if let (Some(halves), &[count @ 1..=4096, rows, cols]) = (halves, &tensor.shape[..])
            && rows.is_multiple_of(2)
        {
            let ((file, start), bytes) = (&tensor.pieces[0], tensor.format.bytes(rows / 2 * cols));
            for (half, name) in halves.into_iter().enumerate() {
                let pieces = (0..count).map(|expert| (file.clone(), start + ((2 * expert + half) * bytes) as u64));
                stacked.insert(
                    name,
                    Tensor { pieces: pieces.collect(), shape: vec![count, rows / 2, cols], format: tensor.format },
                );
            }
        } else {
            stacked.insert(if rest == "down_proj" { whole(rest) } else { name.clone() }, tensor);
        }
    }
    for (name, experts) in apart {
        let first = experts.values().next().expect("each has an expert");
        let alike = |(place, (&index, one)): (usize, (&usize, &Tensor))| {
            place == index && (&one.shape, one.format) == (&first.shape, first.format)
        };
        if !experts.iter().enumerate().all(alike) {
            return Err(Error::corrupt(
                first.path(),
                format_args!("an expert of {} is missing, or unlike the others", quoted(&name)),
            ));
        }
        let (shape, pieces) =
            ([&[experts.len()], &first.shape[..]].concat(), experts.values().map(|one| one.pieces[0].clone()));
        stacked.insert(name, Tensor { pieces: pieces.collect(), shape, format: first.format });
    }
    Ok(stacked)
}
