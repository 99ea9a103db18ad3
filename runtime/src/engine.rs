//! The thread that steps every loaded model in turn, as the leader of the compute team.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tallow_kernels::cpu::Team;

use crate::error::catch_panic;
use crate::exec::Executor;
use crate::memory::host;
use crate::memory::{Budget, Room};
use crate::scheduler::{Pace, Scheduler, Submission};
use crate::{Error, Options, Result};

/// How often the engine checks whether a slow reader has caught up, when it has nothing else to do.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The same for the disk's replies.
const DISK_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// How long a model that was dropped may stay, to write its last pages to the disk.
const MAX_TIME_TO_LEAVE: Duration = Duration::from_secs(30);

/// Tells apart the models on one engine.
type ModelId = u64;

type ExecutorTask = Box<dyn FnOnce(&mut dyn Executor) + Send>;

enum Command {
    Attach(ModelId, Box<Scheduler>),
    Submit(ModelId, Submission),
    WithExecutor(ModelId, ExecutorTask),
    Detach(ModelId),
    /// The sender is dropped once all earlier commands are done, which wakes its receiver.
    Fence(flume::Sender<()>),
    Stop,
}

/// The handle to the engine's thread. Dropping it ends that thread and the compute team.
pub(crate) struct Engine {
    commands: flume::Sender<Command>,
    thread: Option<JoinHandle<()>>,
    next_id: AtomicU64,
    pub budget: Arc<Budget>,
    /// The budget with no model loaded.
    pub total_room: Room,
}

impl Engine {
    /// Starts an engine with the threads and memory that this machine and `options` allow.
    pub fn for_host(options: &Options) -> Result<Arc<Engine>> {
        Engine::start(Team::new(host::threads(options)), host::room(options)?)
    }

    pub fn start(team: Team, room: Room) -> Result<Arc<Engine>> {
        let (commands, inbox) = flume::unbounded();
        let thread = thread::Builder::new().name("tallow-engine".into()).spawn(move || run(&team, &inbox));
        let thread = thread.map_err(|error| Error::Engine(format!("cannot start the engine's thread: {error}.")))?;
        Ok(Arc::new(Engine {
            commands,
            thread: Some(thread),
            next_id: 0.into(),
            budget: Budget::new(room),
            total_room: room,
        }))
    }

    pub fn attach(self: Arc<Self>, scheduler: Scheduler) -> Attached {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.send(Command::Attach(id, Box::new(scheduler)));
        Attached { engine: self, id }
    }

    /// Waits until all earlier commands are done. The memory of the models that were dropped is then free.
    pub fn synchronize(&self) {
        let (fence, passed) = flume::bounded(0);
        self.send(Command::Fence(fence));
        passed.recv().ok();
    }

    /// If the thread is gone, the command is dropped, and whoever waits for its reply sees that.
    fn send(&self, command: Command) {
        self.commands.send(command).ok();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.send(Command::Stop);
        // Waking a reader can drop its task, and with it the last handle, on the engine's own thread.
        if let Some(thread) = self.thread.take().filter(|thread| thread.thread().id() != thread::current().id()) {
            thread.join().ok();
        }
    }
}

/// The handle to one model's scheduler on the engine's thread. Dropping it frees the model's weights and pages.
pub(crate) struct Attached {
    engine: Arc<Engine>,
    id: ModelId,
}

impl Attached {
    pub fn submit(&self, submission: Submission) {
        self.engine.send(Command::Submit(self.id, submission));
    }

    pub fn budget(&self) -> Arc<Budget> {
        Arc::clone(&self.engine.budget)
    }

    /// Has `work` use the model's executor between two steps, and waits for that.
    pub fn with_executor(&self, work: impl FnOnce(&mut dyn Executor) -> Result<()> + Send + 'static) -> Result<()> {
        let (reply, done) = flume::bounded(1);
        let task = move |executor: &mut dyn Executor| drop(reply.send(catch_panic(|| work(executor))));
        self.engine.send(Command::WithExecutor(self.id, Box::new(task)));
        done.recv().map_err(|_| Error::engine_gone())?
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.engine.send(Command::Detach(self.id));
    }
}

/// A model as the engine's thread holds it.
struct RunningModel {
    id: ModelId,
    scheduler: Box<Scheduler>,
    /// When its handle was dropped.
    detached_at: Option<Instant>,
}

impl RunningModel {
    fn may_leave(&self) -> bool {
        self.detached_at.is_some_and(|at| !self.scheduler.has_unwritten_pages() || at.elapsed() > MAX_TIME_TO_LEAVE)
    }
}

fn run(team: &Team, inbox: &flume::Receiver<Command>) {
    let mut models: Vec<RunningModel> = Vec::new();
    let mut pace = Pace::Idle;
    let mut fences = Vec::new();
    let mut is_stopping = false;
    loop {
        let first = match pace {
            Pace::Idle => Some(inbox.recv().unwrap_or(Command::Stop)),
            Pace::Waiting => inbox.recv_timeout(POLL_INTERVAL).ok(),
            Pace::AwaitsDisk => inbox.recv_timeout(DISK_POLL_INTERVAL).ok(),
            Pace::Busy => None,
        };
        for command in first.into_iter().chain(inbox.try_iter()) {
            match command {
                Command::Attach(id, scheduler) => models.push(RunningModel { id, scheduler, detached_at: None }),
                Command::Submit(id, submission) => {
                    if let Some(model) = models.iter_mut().find(|model| model.id == id) {
                        model.scheduler.submit(submission);
                    }
                }
                Command::WithExecutor(id, task) => {
                    if let Some(model) = models.iter_mut().find(|model| model.id == id) {
                        task(model.scheduler.executor());
                    }
                }
                Command::Detach(id) => {
                    if let Some(model) = models.iter_mut().find(|model| model.id == id) {
                        model.detached_at = Some(Instant::now());
                    }
                }
                Command::Fence(fence) => fences.push(fence),
                Command::Stop => is_stopping = true,
            }
        }
        models.retain(|model| !model.may_leave());
        if models.iter().all(|model| model.detached_at.is_none()) {
            fences.clear();
            if is_stopping {
                return;
            }
        }
        // The busiest model decides how long the thread may wait for the next command.
        pace = Pace::Idle;
        for model in &mut models {
            pace = pace.max(turn(&mut model.scheduler, team));
        }
    }
}

/// A failed step is the scheduler's to handle. This catches a panic in the scheduler itself.
fn turn(scheduler: &mut Scheduler, team: &Team) -> Pace {
    catch_panic(|| Ok(scheduler.turn(team))).unwrap_or_else(|error| {
        scheduler.reset(&error);
        Pace::Busy
    })
}
