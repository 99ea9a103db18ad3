//! What the library allocates and frees. The counts are the whole process's, so this is a binary of its own.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tallow::Model;
use tallow_tests::fixtures::Recipe;
use tallow_tests::library::{answer, load, prompt, request};

static CALLS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.fetch_add(1, Relaxed);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Allocations in 200 steady decode steps: the difference between a longer and a shorter answer.
fn steady_allocations(model: &Model) -> usize {
    let run = |max_tokens| {
        let mut request = request(&prompt(1, 8), max_tokens);
        // Both models then say the same, and allocate the same for its text.
        request.sampling.logit_bias = vec![(100, 1e4)];
        (request.logprobs, request.buffered, request.slot) = (None, true, Some(0));
        let before = CALLS.load(Relaxed);
        answer(model, request);
        let calls = CALLS.load(Relaxed) - before;
        model.erase_slot(0).unwrap();
        calls
    };
    // The first run grows the pool, and the harness's own threads can only add to a count.
    let least = |max_tokens| (0..4).map(|_| run(max_tokens)).min().unwrap();
    least(220) - least(20)
}

#[test]
fn a_steady_decode_step_allocates_no_more_at_48_layers_than_at_2() {
    let _alone = ONE_AT_A_TIME.lock();
    let [shallow, deep] = [2, 48].map(|layers| {
        let mut recipe = Recipe::of("qwen2-48");
        let folder = tempfile::tempdir().unwrap();
        recipe.config["num_hidden_layers"] = layers.into();
        recipe.config["layer_types"].as_array_mut().unwrap().truncate(layers);
        recipe.write(folder.path(), 1);
        steady_allocations(&load(&folder, |options| options.threads = Some(2)))
    });
    println!("allocations in 200 steps: {shallow} at 2 layers, {deep} at 48");
    // Less than one more a step: how often the reader blocks varies with the machine's load.
    assert!(shallow > 0 && deep < shallow + 200, "{shallow} at 2 layers, {deep} at 48");
}

#[cfg(target_os = "linux")]
#[test]
fn dropping_the_last_handle_frees_its_threads_and_memory() {
    let _alone = ONE_AT_A_TIME.lock();
    let threads = || {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap();
        let names = tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("comm")).ok());
        names.filter(|name| name.starts_with("tallow")).count()
    };
    let cycle = || {
        let model = load(tallow_tests::fixtures::model("qwen2-48"), |options| options.threads = Some(3));
        let mut stream = model.generate(request(&prompt(1, 100), 5000)).unwrap();
        drop(model);
        stream.next().unwrap().unwrap();
        tallow_tests::server::wait_until("the team has started", || threads() == 3);
        drop(stream);
        tallow_tests::server::wait_until("the team has ended", || threads() == 0);
        LIVE_BYTES.load(Relaxed)
    };
    // The first also sets up what dependencies keep for the life of the process.
    let [first, .., last] = [(); 6].map(|()| cycle());
    assert!(last < first + 16_384, "{first} bytes were live after one load, and {last} after six");
}
