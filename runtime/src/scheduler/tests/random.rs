//! Random arrivals, shared prefixes, cancellations, shifts, saved slots, adapters and drafts of any length, in a starved pool
//! whose executor sometimes fails halfway through a change to a table. Some runs have a disk that is late, and whose
//! files are harmed.

use std::path::Path;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::fake::{END, Reader, Rig, SAVE, VOCABULARY, no_memory, request, words};
use crate::exec::PAGE_TOKENS;
use crate::scheduler::{DraftNetwork, Drafter, NetworkKind, SlotAction};
use crate::{Options, Request, Snapshot};

/// Often an earlier sequence, cut short, carried on, or with a piece removed.
fn prompt(rng: &mut StdRng, earlier: &[Vec<u32>], window: usize) -> Vec<u32> {
    let mut tokens = earlier[earlier.len().saturating_sub(5)..].choose(rng).cloned().unwrap_or_default();
    let [a, b] = [(); 2].map(|()| rng.random_range(0..=tokens.len()));
    match rng.random_range(0..6) {
        0 => tokens.clear(),
        1 => tokens.truncate(a),
        2 => drop(tokens.drain(..a / 2)),
        3 => drop(tokens.splice(a.min(b) / 2..a.max(b) / 2, words(rng.random(), rng.random_range(0..3)))),
        _ => {}
    }
    if tokens.is_empty() || rng.random() {
        tokens.extend(words(rng.random(), rng.random_range(1..80)));
    }
    tokens.truncate(window);
    tokens
}

fn random_request(rng: &mut StdRng, tokens: &[u32], slots: usize) -> Request {
    let mut request = request(tokens, *[0, 1, 5, 40, 90].choose(rng).unwrap());
    (request.sampling.temperature, request.sampling.seed) = (Some(rng.random_range(0..2) as f32), Some(rng.random()));
    request.sampling.repeat_penalty = Some(1.1);
    if rng.random_bool(0.3) {
        // An answer that repeats one token earns the longest drafts, which need several new pages at once.
        request.sampling.logit_bias = vec![(rng.random_range(0..END), 1000.0)];
        request.max_tokens = Some(rng.random_range(40..200));
    }
    request.lora_scales = rng.random_bool(0.2).then(|| vec![rng.random_range(1..=2) as f32]);
    request.context_shift = rng.random_bool(0.2);
    request.keep = *[0, 7, usize::MAX].choose(rng).unwrap();
    request.cache_prompt = rng.random_bool(0.9);
    request.buffered = rng.random_bool(0.2);
    request.slot = rng.random_bool(0.3).then(|| rng.random_range(0..slots));
    request.score_from = rng.random_bool(0.15).then(|| rng.random_range(0..=tokens.len()));
    // Asked for outright, because a request for a slot would otherwise take what that slot has.
    request.cache_reuse = Some(if rng.random_bool(0.4) { 4 } else { 0 });
    request
}

fn simulate(seed: u64, disk: Option<&Path>) -> Snapshot {
    let rng = &mut StdRng::seed_from_u64(seed);
    let slots = rng.random_range(1..=6);
    let window = rng.random_range(40..=200usize);
    let deep = seed.is_multiple_of(2);
    let batch_size = *[1, 3, 16, 50, 512].choose(rng).unwrap();
    let pages = window.div_ceil(PAGE_TOKENS) + [0, 1, 3, 8, 40].choose(rng).unwrap();
    let kinds = [(0, false), (0, false), (0, false), (20, false), (0, true), (20, true)][seed as usize / 2 % 6];
    let states = if kinds == (0, false) { 0 } else { *[1, 2, slots, 5 * slots].choose(rng).unwrap() };
    let options = Options { parallel: slots, batch_size, window: Some(window), ..Options::default() };
    let mut rig = Rig::with_states(options, pages, deep, kinds, states);
    let kind = *[None, None, Some(NetworkKind::Model), Some(NetworkKind::StoringHead)].choose(rng).unwrap();
    let network = kind.map(|kind| DraftNetwork { kind, step_cost: 0.0, output_width: VOCABULARY as usize });
    rig.probe.lock().unwrap().has_head = kind == Some(NetworkKind::StoringHead);
    let max_len = *[6, 3 * PAGE_TOKENS].choose(rng).unwrap();
    let token_cost = *[0.0, 0.01].choose(rng).unwrap();
    rig.scheduler.drafter = Some(Drafter { uses_ngrams: rng.random(), network, max_len, token_cost });
    if let Some(folder) = disk {
        let disk = rig.attach_disk(folder, *[40 << 12, u64::MAX, u64::MAX].choose(rng).unwrap(), seed);
        disk.promptness = *[0.2, 0.7, 1.0].choose(rng).unwrap();
        disk.harm = *[0.0, 0.1].choose(rng).unwrap();
    }
    let memory_is_scarce = rng.random_bool(0.2);
    let mut refusals = 0;
    let mut readers = Vec::<Reader>::new();
    let mut earlier = Vec::new();
    let mut replies = Vec::new();
    let mut submitted = 0;
    let mut saves = Vec::<flume::Receiver<crate::Result<_>>>::new();
    for _ in 0..60 {
        match rng.random_range(0..20) {
            0..=1 if !readers.is_empty() => drop(readers.swap_remove(rng.random_range(0..readers.len()))),
            2 => saves.push(rig.submit_action(rng.random_range(0..slots), SAVE)),
            3 => {
                // A slot that last ran with other LoRA scales is not saved.
                let saved = saves.iter().find_map(|save| save.try_recv().ok());
                let saved = saved.filter(|saved| !matches!(saved, Err(crate::Error::Invalid(_))));
                let action = saved.map_or(SlotAction::Erase, |saved| SlotAction::Restore(saved.unwrap()));
                replies.push(rig.submit_action(rng.random_range(0..slots), action));
            }
            _ => {
                let tokens = prompt(rng, &earlier, window);
                let request = random_request(rng, &tokens, slots);
                readers.push(rig.submit(Request {
                    cache_reuse: if states > 0 { Some(0) } else { request.cache_reuse },
                    ..request
                }));
                earlier.push(tokens);
                submitted += 1;
            }
        }
        if memory_is_scarce && rng.random_bool(0.2) {
            rig.probe.lock().unwrap().refuse_after = Some(rng.random_range(0..4));
            refusals += 1;
        }
        (0..*[0, 0, 1, 3, 20, 100].choose(rng).unwrap()).for_each(|_| _ = rig.turn());
        if let Some(reader) = readers.first_mut().filter(|reader| reader.request.score_from.is_none()) {
            let prompt = reader.prompt().into_iter();
            earlier.push(prompt.chain(reader.read().tokens.iter().map(|token| token.0)).collect());
        }
    }
    // A turn in which the only running stream fails has nothing to step, although others wait.
    (0..=refusals).for_each(|_| rig.settle());
    for reader in &mut readers {
        if reader.read().end == Some(Err(no_memory())) {
            continue;
        }
        assert!(matches!(reader.end, Some(Ok(_))), "seed {seed}: {:?}", reader.end);
        // A shift is exact in a shallow model. In a deep one it must reach nobody who did not ask for it.
        if !deep || reader.request.cache_reuse == Some(0) {
            assert_eq!(reader.tokens, rig.cold(reader), "seed {seed}");
        }
    }
    for reply in replies {
        let error = reply.try_recv().unwrap().err();
        assert!(error.is_none() || error == Some(no_memory()), "seed {seed}: {error:?}");
    }
    let snapshot = rig.snapshot();
    assert_eq!((snapshot.pages_used, snapshot.running, snapshot.queued), (0, 0, 0), "seed {seed}");
    assert!(snapshot.failed <= refusals, "seed {seed}: a refused page fails at most the stream that asked for it");
    assert_eq!(snapshot.finished + snapshot.cancelled + snapshot.failed, submitted, "seed {seed}");
    snapshot
}

#[test]
fn every_finished_stream_equals_its_cold_run_and_no_page_is_lost() {
    let runs: Vec<Snapshot> = (0..900).map(|seed| simulate(seed, None)).collect();
    let met = |count: fn(&Snapshot) -> u64| runs.iter().filter(|run| count(run) > 0).count();
    let met = [met(|run| run.preemptions), met(|run| run.cancelled), met(|run| run.shifted_tokens)];
    assert!(met.iter().all(|&runs| runs > 100), "too few runs met preemption, cancelling or shifting: {met:?}");
    let refused = runs.iter().filter(|run| run.failed > 0).count();
    assert!(refused > 20, "only {refused} runs met an executor that failed");
}

#[test]
fn so_it_is_with_a_disk_that_is_late_and_whose_files_are_harmed() {
    let after_a_restart = |seed| {
        let folder = tempfile::tempdir().unwrap();
        simulate(seed, Some(folder.path()));
        simulate(seed, Some(folder.path()))
    };
    let runs = Vec::from_iter((0..120).map(after_a_restart));
    // The seeds go through the kinds of layer in twelves, and the last six of each have states.
    let met = |count: fn(&Snapshot) -> u64| {
        [0..6, 6..12]
            .map(|kinds| (0..120).filter(|seed| kinds.contains(&(seed % 12)) && count(&runs[*seed]) > 0).count())
    };
    let [hits, failures] = [met(|run| run.disk_hits), met(|run| run.disk_failed_reads)];
    assert!(hits.iter().all(|&runs| runs > 25) && failures.iter().all(|&runs| runs > 5), "{hits:?}, {failures:?}");
}
