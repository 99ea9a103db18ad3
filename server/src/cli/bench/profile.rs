//! Gathers what each op did: sums for the table, and spans for the trace.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use serde_json::{Value, json};
use tallow::bench::{Ceilings, Work};
use tallow::{Observer, OpRun};

struct Sum {
    op: &'static str,
    detail: String,
    calls: u64,
    seconds: f64,
    work: Work,
}

struct Span {
    sum: usize,
    node: usize,
    tokens: usize,
    thread: usize,
    time: std::ops::Range<Instant>,
}

#[derive(Default)]
struct State {
    recording: bool,
    tracing: bool,
    sums: Vec<Sum>,
    spans: Vec<Span>,
    /// The trace of the tests that are done, and when it began.
    events: Vec<Value>,
    start: Option<Instant>,
}

#[derive(Clone, Default)]
pub struct Profile(Arc<Mutex<State>>);

impl State {
    fn hear(&mut self, run: &OpRun) {
        let index =
            self.sums.iter().position(|sum| sum.op == run.op && sum.detail == run.detail).unwrap_or_else(|| {
                let work = Work { integer: run.integer, ..Work::default() };
                self.sums.push(Sum { op: run.op, detail: run.detail.to_owned(), calls: 0, seconds: 0.0, work });
                self.sums.len() - 1
            });
        let sum = &mut self.sums[index];
        sum.calls += 1;
        sum.seconds += (run.time.end - run.time.start).as_secs_f64();
        sum.work.bytes += run.bytes as f64;
        sum.work.macs += run.macs as f64;
        let span = |(thread, time): &(_, _)| Span {
            sum: index,
            node: run.node,
            tokens: run.tokens,
            thread: *thread,
            time: Clone::clone(time),
        };
        self.spans.extend(run.threads.iter().filter(|_| self.tracing).map(span));
    }
}

impl Profile {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn observer(&self, threads: bool) -> Observer {
        let profile = self.clone();
        let mut observer = Observer::new(move |run| {
            let mut state = profile.state();
            if state.recording {
                state.hear(run);
            }
        });
        observer.threads = threads;
        observer
    }

    /// Counts the ops of `work`, and traces them if `traced`.
    pub fn record<T>(&self, traced: bool, work: impl FnOnce() -> T) -> T {
        let set = |recording| {
            let mut state = self.state();
            (state.recording, state.tracing) = (recording, traced);
        };
        set(true);
        let result = work();
        set(false);
        result
    }

    /// Ends a test. Returns its ops, the slowest first.
    pub fn take(&self, test: &str, ceilings: &Ceilings) -> Vec<Value> {
        let state = &mut *self.state();
        let mut sums = std::mem::take(&mut state.sums);
        for Span { sum, node, tokens, thread, time } in state.spans.drain(..) {
            let start = *state.start.get_or_insert(time.start);
            let micros = |from: Instant, to: Instant| (to - from).as_secs_f64() * 1e6;
            state.events.push(json!({
                "ph": "X", "pid": 1, "tid": thread + 1, "ts": micros(start, time.start), "dur": micros(time.start, time.end),
                "name": format!("{} {}", sums[sum].op, sums[sum].detail).trim_end(), "cat": test,
                "args": { "node": node, "tokens": tokens },
            }));
        }
        sums.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        let whole: f64 = sums.iter().map(|sum| sum.seconds).sum();
        let describe = |Sum { op, detail, calls, seconds, work }| {
            let (share, rates) = (seconds / whole, super::rates(work, seconds, ceilings));
            json!({ "op": op, "detail": detail, "calls": calls, "seconds": seconds, "share": share, "rates": rates })
        };
        sums.into_iter().map(describe).collect()
    }

    /// In Chrome's trace format, with a track for each thread.
    pub fn trace(&self) -> String {
        let events = std::mem::take(&mut self.state().events);
        let threads = events.iter().filter_map(|event| event["tid"].as_u64()).max().unwrap_or(0);
        let names = (1..=threads).map(|id| {
            json!({ "ph": "M", "pid": 1, "tid": id, "name": "thread_name", "args": { "name": format!("thread {}", id - 1) } })
        });
        json!({ "traceEvents": Vec::from_iter(names.chain(events)) }).to_string()
    }
}
