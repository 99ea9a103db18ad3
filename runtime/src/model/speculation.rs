//! Choosing where a model's drafts come from, and what they are expected to cost.

use tallow_models::Definition;
use tallow_models::graph::{Graph, Weight};
use tallow_models::source::Source;

use super::draft::DraftModel;
use crate::exec::Placement;
use crate::scheduler::{DraftNetwork, Drafter, NetworkKind};
use crate::{Options, Plan, Quant, Result, Speculation};

/// What verifying one more draft token costs, as a share of a step of one token. Such a step waits for memory, and in
/// that time a CPU can do the arithmetic of about five more tokens, and a GPU of twenty.
const CPU_DRAFT_TOKEN_COST: f32 = 0.2;
const GPU_DRAFT_TOKEN_COST: f32 = 0.05;

/// Where memory limits the window, a file's own head may shorten it to this, but no further.
const AMPLE_WINDOW: usize = 32_768;

/// Reads what the options want to draft with. An MTP head is added to `main`, and a draft model is returned. `source` and
/// `quant` are those that `main` was read with.
pub(super) fn add_head_or_read_model(
    main: &mut Definition,
    source: &Source,
    quant: Option<Quant>,
    options: &Options,
) -> Result<Option<DraftModel>> {
    if main.embedding.is_some() {
        return Ok(None);
    }
    match &options.speculation {
        Speculation::Off | Speculation::Ngram => {}
        Speculation::Auto | Speculation::Mtp => {
            // The model works without its head, so one that cannot be built does not stop it.
            if let Err(cause) = main.add_head(source, quant) {
                tracing::warn!("the model's MTP head is left out: {cause}");
            } else if options.speculation == Speculation::Mtp && main.running_graph().head.is_none() {
                tracing::info!("the model's files have no MTP head, so it drafts from n-grams");
            }
        }
        Speculation::Model(name) => {
            let location = super::find(name, options)?;
            let source = Source::open(&location.path)?;
            if !Definition::is_head(&source)? {
                return DraftModel::read(main, source, location.quant, options).map(Some);
            }
            main.add_head(&source, location.quant.or(quant))?;
        }
    }
    Ok(None)
}

/// Whether drafts would change no bit of an answer.
fn is_invariant(placement: Placement, options: &Options) -> bool {
    placement != Placement::Candle && options.chosen_kernels().is_ok_and(|kernels| kernels.exact())
}

/// Why the model is to run without its head, if it is. `with_head` and `without_head` are its plans.
pub(super) fn reason_against_head(with_head: &Result<Plan>, without_head: &Plan, options: &Options) -> Option<String> {
    if without_head.placement == Placement::Candle {
        return Some("Candle's kernels do not run one".into());
    }
    if options.speculation == Speculation::Auto && !is_invariant(without_head.placement, options) {
        return Some("with these kernels it could change an answer".into());
    }
    match with_head {
        // A head that the user named must fit, as a draft model must.
        _ if matches!(options.speculation, Speculation::Model(_)) => None,
        Err(cause) => Some(format!("it does not fit: {cause}")),
        Ok(plan) if plan.placement != without_head.placement => Some("the GPU has no room for it".into()),
        Ok(plan) if plan.window < without_head.window.min(AMPLE_WINDOW) => Some("it would shorten the window".into()),
        Ok(_) => None,
    }
}

pub(super) fn drafter(
    main: &Definition,
    draft: Option<&Definition>,
    plan: &Plan,
    options: &Options,
) -> Option<Drafter> {
    let network = match draft {
        Some(draft) => Some(draft_model(&main.text.graph, &draft.text.graph)),
        None => head(main.running_graph()),
    };
    let uses_ngrams = match options.speculation {
        Speculation::Off => false,
        Speculation::Ngram => true,
        Speculation::Mtp | Speculation::Model(_) if network.is_some() => false,
        _ => is_invariant(plan.placement, options),
    };
    let on_gpu = plan.gpu_layers == plan.layers && plan.cpu_moe_layers == 0;
    let token_cost = if on_gpu { GPU_DRAFT_TOKEN_COST } else { CPU_DRAFT_TOKEN_COST };
    (uses_ngrams || network.is_some()).then_some(Drafter {
        uses_ngrams,
        network,
        max_len: options.draft_max,
        token_cost,
    })
}

/// A step of one token waits for memory, so its time follows the size of the weights.
fn draft_model(main: &Graph, draft: &Graph) -> DraftNetwork {
    let bytes = |graph: &Graph| graph.weights.iter().map(Weight::bytes).sum::<usize>() as f32;
    DraftNetwork { kind: NetworkKind::Model, step_cost: bytes(draft) / bytes(main), output_width: draft.outputs() }
}

fn head(graph: &Graph) -> Option<DraftNetwork> {
    let kind = if graph.head?.stores_keys { NetworkKind::StoringHead } else { NetworkKind::ReadingHead };
    let step_cost = graph.bytes_read(graph.head_nodes()) / graph.bytes_read(graph.model_nodes());
    Some(DraftNetwork { kind, step_cost: step_cost as f32, output_width: graph.head_nodes().last()?.width })
}
