//! The threads that compute a step. The one that calls [`Team::run`] is a member, so no step is handed over.
//!
//! Each thread owns a contiguous range of a run's tasks, which keeps its reads of memory sequential, and takes from
//! the far end of another's once its own is done. A run ends when its *tasks* are done, not when every thread has
//! checked in: a barrier would make each op wait for a thread that the system has descheduled.

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::memory::Disjoint;

/// Bytes of working memory that each thread has for its task.
pub const SCRATCH_BYTES: usize = 256 << 10;

/// How many times a waiting thread checks its condition before it yields its core.
const SPINS: usize = 200;

/// How long an idle worker spins before it sleeps. It is long enough to cover the sampling between two steps.
const AWAKE: Duration = Duration::from_millis(2);

type Job<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// Prevents false sharing. It takes two cache lines, since processors fetch them in pairs.
#[repr(align(128))]
#[derive(Default)]
struct CachePadded<T>(T);

/// One thread's queue of tasks.
#[derive(Default)]
struct Member {
    /// The range of tasks that are left, with its start in the low 32 bits and its end in the high ones.
    range: AtomicU64,
    asleep: AtomicBool,
}

/// The run in progress.
struct Dispatch {
    job: UnsafeCell<Option<*const Job<'static>>>,
    unfinished: AtomicUsize,
    failed: AtomicBool,
}

struct Shared {
    members: Box<[CachePadded<Member>]>,
    run: CachePadded<Dispatch>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    closing: AtomicBool,
}

// SAFETY: `job` points to a `Sync` closure. It is written only while no task is out, and read only by a task's holder.
unsafe impl Sync for Dispatch {}
// SAFETY: as above.
unsafe impl Send for Dispatch {}

#[repr(align(4096))]
struct Scratch([f32; SCRATCH_BYTES / 4]);

/// When one thread worked on one run.
#[derive(Clone, Copy, Debug)]
pub struct BusySpan {
    /// The thread's index in its team.
    pub thread: usize,
    /// When it began its first task.
    pub start: Instant,
    /// When it ended its last.
    pub end: Instant,
}

/// A fixed set of compute threads, asleep when idle and joined on drop.
pub struct Team {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Box<[UnsafeCell<std::mem::MaybeUninit<Scratch>>]>,
    busy_spans: Cell<Option<Vec<BusySpan>>>,
    /// The team is not `Sync`, so there is one run at a time. A job must be `Sync`, so it cannot start a nested run.
    not_sync: PhantomData<Cell<()>>,
}

impl Team {
    /// A team of `threads`, the caller included. It is smaller if the system refuses to start that many.
    pub fn new(threads: usize) -> Team {
        let threads = threads.max(1);
        let shared = Arc::new(Shared {
            members: (0..threads).map(|_| CachePadded::default()).collect(),
            run: CachePadded(Dispatch { job: None.into(), unfinished: 0.into(), failed: false.into() }),
            panic: None.into(),
            closing: false.into(),
        });
        let workers: Vec<_> = (1..threads)
            .map_while(|index| {
                let shared = shared.clone();
                thread::Builder::new().name(format!("tallow-{index}")).spawn(move || shared.serve(index)).ok()
            })
            .collect();
        // SAFETY: any bytes are a valid `MaybeUninit`.
        let scratch = unsafe { Box::new_zeroed_slice(workers.len() + 1).assume_init() };
        Team { shared, workers, scratch, busy_spans: None.into(), not_sync: PhantomData }
    }

    /// Threads in the team.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `job(task, thread)` once for each task below `tasks`. A panic in one is raised here, after the others.
    pub fn run(&self, tasks: usize, job: impl Fn(usize, usize) + Sync) {
        let Some(mut busy_spans) = self.busy_spans.take() else { return self.share(tasks, &job) };
        let open: Vec<CachePadded<Mutex<Option<BusySpan>>>> =
            (0..self.threads()).map(|_| CachePadded::default()).collect();
        self.share(tasks, &|task, thread| {
            let start = Instant::now();
            job(task, thread);
            let mut span = open[thread].0.lock().unwrap_or_else(PoisonError::into_inner);
            span.get_or_insert(BusySpan { thread, start, end: start }).end = Instant::now();
        });
        busy_spans.extend(open.into_iter().filter_map(|span| span.0.into_inner().ok()?));
        self.busy_spans.set(Some(busy_spans));
    }

    /// Calls `job(index, item)` for each item.
    pub fn for_each<T: Send>(&self, items: &mut [T], job: impl Fn(usize, &mut T) + Sync) {
        self.for_chunks(items, 1, |index, item| job(index, &mut item[0]));
    }

    /// Calls `job(index, chunk)` for each `len` items; the last chunk may be short.
    pub fn for_chunks<T: Send>(&self, items: &mut [T], len: usize, job: impl Fn(usize, &mut [T]) + Sync) {
        let total = items.len();
        let items = Disjoint::new(items);
        self.run(total.div_ceil(len), |task, _| {
            // SAFETY: each task runs once, and has its own chunk.
            job(task, unsafe { items.part(task * len, len.min(total - task * len)) })
        });
    }

    /// Calls `job(task, scratch)` with [`SCRATCH_BYTES`] of the thread's own, aligned to a cache line.
    pub(crate) fn run_with_scratch(&self, tasks: usize, job: impl Fn(usize, &mut [f32]) + Sync) {
        // SAFETY: the scratch began as zeros, and only this method, which cannot be running already, refers to it.
        let all = unsafe {
            std::slice::from_raw_parts_mut(UnsafeCell::raw_get(self.scratch.as_ptr()).cast::<Scratch>(), self.threads())
        };
        let all = Disjoint::new(all);
        // SAFETY: a thread runs one task at a time.
        self.run(tasks, |task, thread| job(task, unsafe { &mut all.part(thread, 1)[0].0 }));
    }

    /// Does `work`, and tells when each thread was busy with it.
    pub fn watch<R>(&self, work: impl FnOnce() -> R) -> (R, Vec<BusySpan>) {
        self.busy_spans.set(Some(Vec::new()));
        let result = work();
        (result, self.busy_spans.take().unwrap_or_default())
    }

    /// Deals the tasks out in equal ranges, works as thread 0, and waits until all the tasks are done.
    fn share(&self, tasks: usize, job: &Job) {
        let threads = self.threads().min(tasks);
        if threads <= 1 {
            return (0..tasks).for_each(|task| job(task, 0));
        }
        assert!(u32::try_from(tasks).is_ok());
        let Shared { members, run: CachePadded(run), panic, .. } = &*self.shared;
        // SAFETY: no task is out, so nothing reads `job`; and the closure outlives its use, since this call returns
        // only after the last task.
        unsafe { *run.job.get() = Some(std::mem::transmute::<*const Job, *const Job<'static>>(job)) };
        run.unfinished.store(tasks, Relaxed);
        let bound = |thread: usize| (tasks * thread).div_ceil(threads) as u64;
        for thread in (0..threads).rev() {
            let member = &members[thread].0;
            member.range.store(bound(thread) | bound(thread + 1) << 32, SeqCst);
            if member.asleep.load(SeqCst) {
                self.workers[thread - 1].thread().unpark();
            }
        }
        self.shared.work(0);
        let finished = || run.unfinished.load(Acquire) == 0;
        while !spin_until(finished) {
            thread::yield_now();
        }
        if run.failed.load(Relaxed) {
            run.failed.store(false, Relaxed);
            let payload = panic.lock().unwrap_or_else(PoisonError::into_inner).take();
            resume_unwind(payload.expect("a failed task leaves its panic"));
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Tasks' panics are caught, so there is none to pass on.
            let _ = worker.join();
        }
    }
}

impl Member {
    fn has_tasks(&self) -> bool {
        let range = self.range.load(SeqCst);
        (range as u32) < (range >> 32) as u32
    }

    /// Takes a task. The owner takes the first that is left, and a thread that steals takes the last.
    fn take(&self, is_owner: bool) -> Option<usize> {
        let shrink = |range: u64| {
            let has_tasks = (range as u32) < (range >> 32) as u32;
            has_tasks.then(|| if is_owner { range + 1 } else { range - (1 << 32) })
        };
        let range = self.range.fetch_update(Acquire, Relaxed, shrink).ok()?;
        Some(if is_owner { range as u32 as usize } else { (range >> 32) as usize - 1 })
    }
}

impl Shared {
    /// A worker's main loop.
    fn serve(&self, thread: usize) {
        let member = &self.members[thread].0;
        while !self.closing.load(SeqCst) {
            let since = Instant::now();
            while !spin_until(|| member.has_tasks()) && since.elapsed() < AWAKE {
                thread::yield_now();
            }
            if member.has_tasks() {
                self.work(thread);
                continue;
            }
            // The flag is set before the last check for tasks. So the leader, who sets the tasks and then reads the
            // flag, cannot miss a worker that is falling asleep.
            member.asleep.store(true, SeqCst);
            if !member.has_tasks() && !self.closing.load(SeqCst) {
                thread::park();
            }
            member.asleep.store(false, SeqCst);
        }
    }

    /// Runs the thread's own tasks, and then steals the others' until none is left.
    fn work(&self, thread: usize) {
        let run = &self.run.0;
        let mut done = 0;
        for owner in (thread..self.members.len()).chain(0..thread) {
            while let Some(task) = self.members[owner].0.take(owner == thread) {
                // SAFETY: the job was set before the ranges, and stays until `unfinished` has counted this task.
                let job = unsafe { &*(*run.job.get()).expect("a task has a job") };
                if let Err(payload) = catch_unwind(AssertUnwindSafe(|| job(task, thread))) {
                    *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
                    run.failed.store(true, Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 {
            run.unfinished.fetch_sub(done, Release);
        }
    }
}

/// Returns false if `ready` is still false after [`SPINS`] checks.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_with_any_number_of_threads() {
        for threads in [1, 2, 5] {
            let team = Team::new(threads);
            for tasks in (0..40).cycle().take(2000) {
                let mut counts = vec![0; tasks];
                team.for_each(&mut counts, |index, count| *count += index + 1);
                assert!(counts.into_iter().eq(1..=tasks));
            }
        }
    }

    #[test]
    fn a_sleeping_worker_wakes_for_a_run() {
        let team = Team::new(2);
        while !team.shared.members[1].0.asleep.load(SeqCst) {
            thread::yield_now();
        }
        let both = std::sync::Barrier::new(2);
        let ((), busy_spans) = team.watch(|| {
            team.run(2, |_, _| {
                both.wait();
            })
        });
        assert_eq!(busy_spans.iter().map(|span| span.thread).collect::<Vec<_>>(), [0, 1]);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_team_goes_on() {
        let team = Team::new(3);
        let failure = catch_unwind(AssertUnwindSafe(|| team.run(9, |task, _| assert!(task != 7, "seven"))));
        assert_eq!(failure.unwrap_err().downcast_ref(), Some(&"seven"));
        let sum = AtomicUsize::new(0);
        team.run(9, |task, _| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 36);
    }
}
