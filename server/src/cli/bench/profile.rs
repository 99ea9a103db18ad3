//! Gathers what each op did: sums for the table, and spans for the trace.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use serde_json::{Value, json};
use tallow::bench::{Ceilings, Work};
use tallow::{Observer, OpRun};

/// The totals of all runs of one op with one `detail`.
struct Sum {
    op: &'static str,
    detail: String,
    calls: u64,
    seconds: f64,
    work: Work,
}

/// One thread's part in one run of an op.
struct Span {
    /// An index into `State::sums`.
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
    /// The trace events of the tests that are done.
    events: Vec<Value>,
    /// The start of the first span, from which the trace counts time.
    start: Option<Instant>,
}

#[derive(Clone, Default)]
pub struct Profile(Arc<Mutex<State>>);

impl State {
    fn record_op(&mut self, run: &OpRun) {
        let index = match self.sums.iter().position(|sum| sum.op == run.op && sum.detail == run.detail) {
            Some(index) => index,
            None => {
                let work = Work { integer: run.integer, ..Work::default() };
                self.sums.push(Sum { op: run.op, detail: run.detail.to_owned(), calls: 0, seconds: 0.0, work });
                self.sums.len() - 1
            }
        };
        let sum = &mut self.sums[index];
        sum.calls += 1;
        sum.seconds += (run.time.end - run.time.start).as_secs_f64();
        sum.work.bytes += run.bytes as f64;
        sum.work.macs += run.macs as f64;
        if self.tracing {
            for (thread, time) in run.threads.iter().cloned() {
                self.spans.push(Span { sum: index, node: run.node, tokens: run.tokens, thread, time });
            }
        }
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
                state.record_op(run);
            }
        });
        observer.threads = threads;
        observer
    }

    /// Counts the ops of `work`, and traces them if `traced`.
    pub fn record<T>(&self, traced: bool, work: impl FnOnce() -> T) -> T {
        let set = |recording| {
            let mut state = self.state();
            state.recording = recording;
            state.tracing = traced;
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
                "ph": "X",
                "pid": 1,
                "tid": thread + 1,
                "ts": micros(start, time.start),
                "dur": micros(time.start, time.end),
                "name": format!("{} {}", sums[sum].op, sums[sum].detail).trim_end(),
                "cat": test,
                "args": { "node": node, "tokens": tokens },
            }));
        }
        sums.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        let whole: f64 = sums.iter().map(|sum| sum.seconds).sum();
        let describe = |Sum { op, detail, calls, seconds, work }| {
            let share = seconds / whole;
            let rates = super::rates(work, seconds, ceilings);
            json!({ "op": op, "detail": detail, "calls": calls, "seconds": seconds, "share": share, "rates": rates })
        };
        sums.into_iter().map(describe).collect()
    }

    /// The trace in Chrome's format, with a track for each thread.
    pub fn trace(&self) -> String {
        let events = std::mem::take(&mut self.state().events);
        let threads = events.iter().filter_map(|event| event["tid"].as_u64()).max().unwrap_or(0);
        let names = (1..=threads).map(|id| {
            let name = format!("thread {}", id - 1);
            json!({ "ph": "M", "pid": 1, "tid": id, "name": "thread_name", "args": { "name": name } })
        });
        json!({ "traceEvents": Vec::from_iter(names.chain(events)) }).to_string()
    }
}
