//! The scheduler, turned by hand over a fake executor.

mod cache;
mod disk;
mod engine;
mod fake;
mod random;

use std::time::Duration;

use fake::{END, Rig, request, words};

use super::Pace;
use super::job::BACKLOG;
use crate::{Error, Finish, Options, Request, Result};

fn rig(parallel: usize, pages: usize) -> Rig {
    Rig::new(Options { parallel, ..Options::default() }, pages, true)
}

#[test]
fn a_lone_prefill_takes_whole_batches() {
    let mut rig = rig(4, 64);
    rig.run_exact(request(&words(1, 1100), 2));
    assert_eq!(rig.steps(), [[(0, 512)], [(0, 512)], [(0, 76)], [(0, 1)]]);
    assert_eq!(rig.turn(), Pace::Idle);
}

#[test]
fn beside_a_decoding_stream_no_step_holds_a_twentieth_of_a_long_prefill() {
    let mut rig = rig(2, 160);
    let _chat = rig.submit(request(&words(1, 5), 500));
    rig.turn();
    rig.steps();
    let mut long = rig.submit(request(&words(2, 4000), 0));
    while long.read().end.is_none() {
        rig.turn();
    }
    // In the rig, a token costs 1,000 and one more for each before it.
    let whole = (0..4000).map(|at| 1000 + at).sum::<usize>();
    let mut position = 0;
    let steps = rig.steps();
    for step in &steps {
        let [(0, 1), (1, len)] = step[..] else { panic!("{step:?}") };
        assert!((position..position + len).map(|at| 1000 + at).sum::<usize>() < whole / 20);
        position += len;
    }
    assert!(position == 4000 && steps.len() < 60, "{} steps", steps.len());
}

#[test]
fn short_prompts_overtake_a_long_one_without_starving_it() {
    let mut rig = rig(2, 160);
    let mut long = rig.submit(request(&words(0, 2000), 1));
    rig.turn();
    let mut short = rig.submit(request(&words(1, 20), 1));
    rig.turn();
    assert!(short.read().end.is_some() && long.read().tokens.is_empty());

    let flood: Vec<_> =
        (0..200).map(|_| rig.submit(Request { cache_prompt: false, ..request(&words(2, 512), 1) })).collect();
    while long.read().end.is_none() {
        rig.turn();
    }
    assert!(flood.iter().filter(|reader| reader.events.is_empty()).count() > 100);
}

#[test]
fn streams_take_turns_when_a_batch_cannot_hold_them_all() {
    let mut rig = Rig::new(Options { parallel: 3, batch_size: 1, ..Options::default() }, 16, true);
    let mut readers = [1, 2, 3].map(|seed| rig.submit(request(&words(seed, 2), 100)));
    (0..90).for_each(|_| _ = rig.turn());
    assert!(readers.iter_mut().all(|reader| reader.read().tokens.len() > 20));
}

#[test]
fn requests_beyond_the_slots_wait_in_order_but_not_behind_one_that_wants_a_busy_slot() {
    let mut rig = rig(2, 16);
    let slots = [(None, 50), (Some(0), 1), (None, 1), (None, 1)];
    let mut readers = slots.map(|(slot, tokens)| rig.submit(Request { slot, ..request(&[1], tokens) }));
    assert_eq!(rig.snapshot().queued, 4);
    let mut ended = |rig: &mut Rig| (rig.turn(), readers.each_mut().map(|reader| reader.read().end.is_some())).1;
    assert_eq!(ended(&mut rig), [false, false, true, false]);
    assert_eq!(ended(&mut rig), [false, false, true, true]);
    assert_eq!((rig.snapshot().running, rig.snapshot().queued), (1, 1));
    rig.settle();
    assert_eq!(readers[1].summary().slot, 0);
}

#[test]
fn an_answer_ends_at_its_end_token_stop_string_limit_or_window() {
    let mut rig = rig(1, 2);
    let mut whole = rig.run(request(&words(1, 50), 1000));
    assert_eq!((whole.summary().finish, whole.summary().generated_tokens, whole.text.len()), (Finish::Length, 14, 14));
    assert_eq!(rig.run(Request { window: Some(53), ..request(&words(1, 50), 9) }).text, whole.text[..3]);
    assert_eq!(rig.run(request(&words(1, 64), 9)).summary().generated_tokens, 0);

    let stop = whole.text[6..10].to_owned();
    let mut stopped = rig.run(Request { stop: vec![stop.clone()], ..request(&words(1, 50), 1000) });
    assert_eq!((stopped.summary().finish, &*stopped.text), (Finish::Stop(stop.clone()), &whole.text[..6]));
    assert_eq!(rig.run(Request { stop: vec![stop], ..request(&words(1, 50), 8) }).text, whole.text[..8]);

    let mut ending = request(&words(1, 50), 1000);
    ending.sampling.logit_bias = vec![(END, 100.0)];
    let mut ended = rig.run(ending);
    assert_eq!((ended.summary().finish, ended.tokens.len(), &*ended.text), (Finish::EndOfTurn, 1, ""));
}

#[test]
fn a_buffered_answer_comes_all_at_once_and_never_stalls() {
    let mut rig = Rig::new(Options { stall_timeout: Duration::ZERO, ..Options::default() }, 40, false);
    let mut reader = rig.submit(Request { buffered: true, ..request(&[1], BACKLOG + 10) });
    (0..BACKLOG + 9).for_each(|_| _ = rig.turn());
    assert!(reader.events.is_empty());
    rig.turn();
    rig.exact(&mut reader);
}

#[test]
fn a_hang_up_frees_the_slot_within_a_step_and_keeps_what_was_prefilled() {
    let mut rig = rig(1, 64);
    let prefilling = rig.submit(request(&words(1, 1500), 1));
    let queued = rig.submit(request(&words(2, 9), 1));
    rig.turn();
    drop((prefilling, queued));
    rig.turn();
    let snapshot = rig.snapshot();
    assert_eq!((snapshot.running, snapshot.queued, snapshot.cancelled, snapshot.steps), (0, 0, 2, 1));
    assert_eq!(rig.run_exact(request(&words(1, 1500), 1)), 512);
}

#[test]
fn a_reader_that_stops_holds_up_nobody_and_can_go_on_later() {
    let mut rig = rig(2, 40);
    let mut slow = rig.submit(request(&[1], BACKLOG + 10));
    rig.settle();
    assert_eq!((slow.events.len(), rig.turn()), (BACKLOG, Pace::Waiting));
    // This needs the pages that the paused stream holds.
    rig.run_exact(request(&words(2, 600), 5));
    slow.read();
    rig.settle();
    rig.exact(&mut slow);
}

#[test]
fn a_reader_that_stays_away_loses_its_slot() {
    let mut rig = Rig::new(Options { parallel: 1, stall_timeout: Duration::ZERO, ..Options::default() }, 40, false);
    let mut slow = rig.submit(request(&[1], BACKLOG + 10));
    rig.run_exact(request(&[2], 1));
    assert_eq!(slow.read().end, Some(Err(Error::Stalled)));
}

#[test]
fn a_failed_step_fails_its_requests_caches_nothing_of_theirs_and_the_next_runs() {
    let faults: [fn() -> Result<()>; 2] = [|| Err(Error::Engine("broken".into())), || panic!("broken")];
    for fault in faults {
        let mut rig = rig(1, 64);
        rig.run_exact(request(&words(1, 64), 0));
        let mut doomed = rig.submit(request(&words(1, 700), 1));
        let mut next = rig.submit(request(&words(1, 700), 1));
        rig.turn();
        rig.probe.lock().unwrap().fault = Some(Box::new(fault));
        rig.settle();
        assert!(matches!(&doomed.read().end, Some(Err(Error::Engine(message))) if message.contains("broken")));
        assert_eq!((doomed.tokens.len(), rig.exact(&mut next), rig.snapshot().failed), (0, 64, 1));
    }
}

#[test]
fn after_a_reset_running_streams_have_failed_and_queued_ones_run() {
    let mut rig = rig(1, 8);
    let mut running = rig.submit(request(&words(1, 40), 9));
    let mut queued = rig.submit(request(&words(1, 40), 9));
    rig.turn();
    rig.scheduler.reset(&Error::engine_gone());
    rig.settle();
    assert_eq!((running.read().end.clone(), rig.exact(&mut queued)), (Some(Err(Error::engine_gone())), 0));
}

#[test]
fn in_a_starved_pool_the_newest_stream_is_preempted_and_nothing_changes() {
    let mut rig = rig(2, 4);
    let [mut old, mut new] = [1, 2].map(|seed| rig.submit(request(&words(seed, 10), 110)));
    (0..110).for_each(|_| _ = rig.turn());
    rig.exact(&mut old);
    rig.settle();
    rig.exact(&mut new);
    let snapshot = rig.snapshot();
    assert_eq!((snapshot.preemptions, snapshot.generated_tokens, snapshot.pages_used), (1, 220, 0));
    assert_eq!((snapshot.time_to_first_token.count(), snapshot.inter_token_time.count()), (2, 218));
}

#[test]
fn with_context_shift_an_answer_goes_on_as_a_request_for_the_kept_tokens_would() {
    let mut rig = rig(1, 2);
    let prompt = words(1, 50);
    let mut shifted = rig.run(Request { context_shift: true, keep: 4, ..request(&prompt, 20) });
    let summary = shifted.summary();
    assert_eq!((summary.prompt_tokens, summary.generated_tokens, summary.discarded_tokens), (50, 20, 30));
    let before = shifted.tokens[..14].iter().map(|token| token.0);
    let kept = Vec::from_iter(prompt[..4].iter().chain(&prompt[34..]).copied().chain(before));
    assert_eq!(rig.run(request(&kept, 6)).tokens, shifted.tokens[14..]);
}

#[test]
fn prefill_is_reported_before_the_first_step_and_after_each() {
    let mut rig = rig(1, 64);
    rig.run(request(&words(1, 100), 0));
    let reader = rig.run(Request { report_prefill: true, ..request(&words(1, 700), 3) });
    let reports = Vec::from_iter(reader.prefills.iter().map(|report| [report.total, report.cached, report.done]));
    assert_eq!(reports, [[700, 100, 100], [700, 100, 612], [700, 100, 700]]);
}

#[test]
fn a_stop_token_ends_the_turn_and_has_no_text() {
    let mut rig = rig(1, 2);
    let whole = rig.run(request(&words(1, 9), 9));
    let stop = whole.tokens[5].0;
    let first = whole.tokens.iter().position(|token| token.0 == stop).unwrap();
    let mut stopped = rig.run(Request { stop_tokens: vec![stop], ..request(&words(1, 9), 9) });
    assert_eq!((stopped.summary().finish, &*stopped.text), (Finish::EndOfTurn, &whole.text[..first]));
}
