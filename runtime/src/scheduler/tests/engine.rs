//! Schedulers on the engine's own thread.

use std::sync::Arc;

use tallow_kernels::cpu::Team;

use super::fake::{Reader, Rig, request, words};
use super::rig;
use crate::engine::{Attached, Engine};

fn attach(engine: &Arc<Engine>, deep: bool) -> (Rig, Attached) {
    let mut model = Rig::new(crate::Options::default(), 8, deep);
    let scheduler = std::mem::replace(&mut model.scheduler, rig(1, 1).scheduler);
    (model, engine.clone().attach(scheduler))
}

fn submit((model, attached): &(Rig, Attached), max_tokens: usize) -> Reader {
    let (work, reader) = model.prepare(request(&words(1, 40), max_tokens));
    attached.submit(work);
    reader
}

fn wait(reader: &mut Reader) -> &mut Reader {
    while !reader.events.is_disconnected() {
        std::thread::yield_now();
    }
    reader
}

#[test]
fn one_engine_steps_several_models_and_frees_one_that_leaves() {
    let engine = Engine::start(Team::new(2), crate::memory::Room::default()).unwrap();
    let [deep, shallow] = [true, false].map(|deep| attach(&engine, deep));
    let mut readers = [submit(&deep, 100), submit(&shallow, 100)];
    deep.0.exact(wait(&mut readers[0]));
    shallow.0.exact(wait(&mut readers[1]));

    drop(deep.1);
    assert_eq!(shallow.0.exact(wait(&mut submit(&shallow, 1))), 39);
    assert_eq!(Arc::strong_count(&deep.0.probe), 1);
}

#[test]
fn a_snapshot_does_not_wait_for_a_step() {
    let model = attach(&Engine::start(Team::new(1), crate::memory::Room::default()).unwrap(), true);
    let (entered, inside) = flume::bounded(1);
    let (release, released) = flume::bounded::<()>(1);
    model.0.probe.lock().unwrap().fault = Some(Box::new(move || {
        entered.send(()).unwrap();
        released.recv().ok();
        Ok(())
    }));
    let _running = submit(&model, 1);
    inside.recv().unwrap();
    let _queued = submit(&model, 1);
    let snapshot = model.0.snapshot();
    drop(release);
    assert_eq!((snapshot.running, snapshot.queued, snapshot.steps, snapshot.pages_used), (1, 1, 0, 2));
    assert_eq!((snapshot.slots[0].busy, snapshot.slots[0].prompt_tokens), (true, 40));
}
