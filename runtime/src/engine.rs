//! The thread that steps every loaded model in turn, as the leader of the compute team.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tallow_kernels::cpu::Team;

use crate::error::catch_panic;
use crate::memory::host;
use crate::memory::{Budget, Room};
use crate::scheduler::{Pace, Scheduler, Submission};
use crate::{Error, Options, Result};

/// How often the engine looks whether a reader has caught up, when nothing else is left to do.
const POLL: Duration = Duration::from_millis(10);

enum Command {
    Attach(u64, Box<Scheduler>),
    Submit(u64, Submission),
    Detach(u64),
    /// Dropped once all before it is done.
    Fence(flume::Sender<()>),
    Stop,
}

/// Dropping it ends its threads.
pub(crate) struct Engine {
    commands: flume::Sender<Command>,
    thread: Option<JoinHandle<()>>,
    attached: AtomicU64,
    pub budget: Arc<Budget>,
    /// The budget with no model loaded.
    pub whole_room: Room,
}

impl Engine {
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
            attached: 0.into(),
            budget: Budget::new(room),
            whole_room: room,
        }))
    }

    pub fn attach(self: Arc<Self>, scheduler: Scheduler) -> Attached {
        let id = self.attached.fetch_add(1, Ordering::Relaxed);
        self.send(Command::Attach(id, Box::new(scheduler)));
        Attached { engine: self, id }
    }

    /// Waits until the memory of the models that were dropped is free.
    pub fn catch_up(&self) {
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

/// A model's place on the engine. Dropping it frees the model's weights and pages.
pub(crate) struct Attached {
    engine: Arc<Engine>,
    id: u64,
}

impl Attached {
    pub fn submit(&self, submission: Submission) {
        self.engine.send(Command::Submit(self.id, submission));
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.engine.send(Command::Detach(self.id));
    }
}

fn run(team: &Team, inbox: &flume::Receiver<Command>) {
    let mut models: Vec<(u64, Box<Scheduler>)> = Vec::new();
    let mut pace = Pace::Idle;
    loop {
        let first = match pace {
            Pace::Idle => Some(inbox.recv().unwrap_or(Command::Stop)),
            Pace::Waiting => inbox.recv_timeout(POLL).ok(),
            Pace::Busy => None,
        };
        for command in first.into_iter().chain(inbox.try_iter()) {
            match command {
                Command::Attach(id, scheduler) => models.push((id, scheduler)),
                Command::Submit(id, submission) => {
                    if let Some((_, scheduler)) = models.iter_mut().find(|model| model.0 == id) {
                        scheduler.submit(submission);
                    }
                }
                Command::Detach(id) => models.retain(|model| model.0 != id),
                Command::Fence(fence) => drop(fence),
                Command::Stop => return,
            }
        }
        pace = models.iter_mut().map(|(_, scheduler)| turn(scheduler, team)).max().unwrap_or(Pace::Idle);
    }
}

/// A failed step is the scheduler's to handle. This catches a panic in the scheduler itself.
fn turn(scheduler: &mut Scheduler, team: &Team) -> Pace {
    catch_panic(|| Ok(scheduler.turn(team))).unwrap_or_else(|error| {
        scheduler.reset(&error);
        Pace::Busy
    })
}
