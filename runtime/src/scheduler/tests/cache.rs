//! Prefixes, shifts and saved slots.

use super::fake::{Rig, request, words};
use super::rig;
use crate::memory::Allowance;
use crate::scheduler::SlotAction;
use crate::{Options, Request};

fn reusing(slot: Option<usize>, tokens: &[u32]) -> Request {
    Request { slot, cache_reuse: Some(4), ..request(tokens, 3) }
}

#[test]
fn a_prefix_is_reused_to_the_token_and_a_full_hit_computes_one() {
    for shared in [1, 31, 32, 33, 64, 99] {
        let mut rig = rig(2, 16);
        let first = words(1, 100);
        assert_eq!(rig.run_exact(request(&first, 3)), 0);
        let second = [&first[..shared], &[(first[shared] + 1) % 20, 3, 4]].concat();
        assert_eq!(rig.run_exact(Request { slot: Some(1), ..request(&second, 3) }), shared);
        assert_eq!(rig.run_exact(request(&first, 3)), 99);
        assert_eq!(rig.run_exact(Request { cache_prompt: false, ..request(&first, 3) }), 0);
        assert_eq!(rig.run_exact(Request { score_from: Some(70), ..request(&first, 0) }), 69);
    }
}

#[test]
fn a_prompt_that_fills_the_pool_still_hits_it() {
    let mut rig = rig(1, 3);
    rig.run_exact(request(&words(1, 90), 3));
    assert_eq!(rig.run_exact(request(&words(1, 90), 3)), 89);
}

#[test]
fn requests_that_arrive_together_compute_their_common_prefix_once() {
    let mut rig = rig(4, 200);
    let common = words(0, 1010);
    let mut readers = [1, 2, 3, 4].map(|seed| rig.submit(request(&[&common[..], &words(seed, 10)].concat(), 40)));
    rig.settle();
    assert_eq!(readers.each_mut().map(|reader| rig.exact(reader)), [0, 1010, 1010, 1010]);
    assert_eq!(rig.snapshot().prompt_tokens, 1010 + 4 * 10);
}

#[test]
fn repeating_a_request_takes_no_more_pages() {
    let mut rig = rig(2, 100);
    for round in 0..20 {
        rig.run_exact(Request { cache_prompt: round % 2 == 0, ..request(&words(1, 70), 40) });
    }
    assert_eq!((rig.snapshot().pages_cached, rig.probe.lock().unwrap().pages), (4, 8));
}

#[test]
fn the_least_recently_used_prefix_is_evicted_from_its_end() {
    let mut rig = rig(1, 8);
    for (seed, len) in [(1, 90), (2, 90), (1, 90), (3, 90)] {
        rig.run_exact(request(&words(seed, len), 0));
    }
    assert_eq!(
        [1, 2].map(|seed| rig.scheduler.kv.find_exact(&words(seed, 90), Default::default()).prefix_len()),
        [90, 64]
    );
}

#[test]
fn text_removed_from_the_front_or_middle_is_shifted_over() {
    let mut rig = Rig::new(Options::default(), 64, false);
    let [a, b, c, d, e] = [1, 2, 3, 4, 5].map(|seed| words(seed, 30 + 7 * seed as usize));
    rig.run_exact(reusing(None, &[&a[..], &b, &c, &d, &e].concat()));
    rig.run_exact(reusing(None, &words(6, 50)));
    let ace = [&a[..], &c, &e].concat();
    assert_eq!(rig.run_exact(reusing(None, &ace)), ace.len() - 1);
    assert_eq!(rig.snapshot().shifted_tokens as usize, c.len() + e.len() - 1);
    // With a token at the seam that has to be computed between two shifted runs.
    let seamed = [&a[5..], &[24, 24], &e[1..], &[0]].concat();
    assert_eq!(rig.run_exact(reusing(None, &seamed)), seamed.len() - 3);
}

#[test]
fn a_sequence_that_fills_the_pool_can_still_be_shifted() {
    for (len, least) in [(280, 239), (316, 240)] {
        let mut rig = Rig::new(Options::default(), 10, false);
        rig.run_exact(reusing(None, &words(1, len)));
        assert!(rig.run_exact(reusing(None, &words(1, len)[40..])) >= least);
    }
}

#[test]
fn shifted_state_serves_its_own_slot_only_even_after_it_is_saved() {
    let mut first = rig(2, 64);
    let mut second = rig(2, 64);
    let tokens = words(1, 150);
    first.run_exact(reusing(Some(0), &tokens));
    let kept = [&tokens[..40], &tokens[60..]].concat();
    let shifted = first.run(reusing(Some(0), &kept));
    assert_ne!(shifted.tokens, first.cold(&shifted));
    second.act(0, SlotAction::Restore(first.save(0)));
    for rig in [&mut first, &mut second] {
        let cached = rig.run_exact(reusing(Some(1), &kept[..100]));
        assert!((32..=40).contains(&cached), "{cached}");
        let mut again = rig.run(Request { slot: Some(0), ..request(&kept, 3) });
        assert_eq!((again.summary().cached_tokens, &again.tokens), (kept.len() - 1, &shifted.tokens));
        rig.run_exact(Request { cache_reuse: Some(0), ..reusing(Some(0), &kept) });
    }
}

#[test]
fn a_restored_slot_serves_every_slot_and_an_erased_one_none() {
    let mut first = rig(2, 16);
    let mut second = rig(2, 16);
    let tokens = words(1, 100);
    first.run_exact(request(&tokens, 1));
    second.act(0, SlotAction::Restore(first.save(0)));
    assert_eq!(second.run_exact(Request { slot: Some(1), ..request(&tokens, 1) }), 99);

    assert_eq!(first.act(0, SlotAction::Erase).history.tokens, tokens);
    assert_eq!(first.run_exact(request(&tokens, 1)), 0);
    second.act(0, SlotAction::Erase);
    assert_eq!(second.save(1).history.tokens, tokens);
}

#[test]
fn a_stream_whose_page_another_model_took_does_not_resume_from_a_state_beyond_its_pages() {
    let mut rig = Rig::with_states(Options { parallel: 2, ..Options::default() }, 8, true, (0, true), 4);
    let tokens = words(1, 40);
    let _running = rig.submit(request(&tokens, 20));
    (0..3).for_each(|_| _ = rig.turn());
    let (_, running) = rig.scheduler.slots.running().next().unwrap();
    let prefix = running.table.as_ref().unwrap().prefix(39);
    let kv = &mut rig.scheduler.kv;
    let mut reuse = kv.find_exact(&[], Default::default());
    reuse.offer(prefix);
    kv.find_checkpoint(&mut reuse, 1, &tokens, Vec::new(), |len| len);
    assert_eq!(reuse.prefix_len(), 39);

    // A model is loaded on another thread, so it can take the free memory at any moment.
    let _other_model = Allowance::new(rig.budget.clone(), u64::MAX, 1, 0);
    let table = kv.open(&mut *rig.scheduler.executor, 1, &reuse, &tokens, crate::kv::Sharing::WhileRunning).unwrap();
    assert_eq!(table.position(), 0);
}
