//! The `tallow` crate as a program uses it.

use futures_util::StreamExt;
use tallow::{Error, Event, Finish, Message, Model, Options, Plan, Quant, Request, Sampling, Stream};
use tallow_tests::fixtures;
use tallow_tests::library::{answer, load, prompt, request};
use tallow_tests::server::wait_until;

fn tiny(set: impl FnOnce(&mut Options)) -> Model {
    load(fixtures::model("llama3"), set)
}

fn with(mut request: Request, set: impl FnOnce(&mut Request)) -> Request {
    set(&mut request);
    request
}

fn chat() -> Request {
    with(Request::chat([Message::user("Hello")]), |request| {
        (request.sampling, request.max_tokens, request.ignore_eos) = (Sampling::greedy(), Some(30), true);
    })
}

#[tokio::test]
async fn an_answer_is_the_same_blocking_buffered_and_async_on_another_thread() {
    let model = tiny(|_| ());
    let text = model.generate(chat()).unwrap().text().unwrap();
    assert!(!text.is_empty());
    assert_eq!(model.generate(with(chat(), |request| request.buffered = true)).unwrap().text().unwrap(), text);
    let events = tokio::spawn(async move { StreamExt::collect::<Vec<_>>(model.generate(chat()).unwrap()).await });
    let events: Vec<Event> = events.await.unwrap().into_iter().map(Result::unwrap).collect();
    assert_eq!(events.iter().map(Event::text).collect::<String>(), text);
    assert!(matches!(&events[30..], [Event::Done(summary)] if summary.finish == Finish::Length));
}

#[test]
fn handles_cross_threads_and_a_stream_outlives_its_model() {
    fn shared<T: Clone + Send + Sync + 'static>(value: T) -> T {
        value
    }
    let stream: Stream = shared(tiny(|_| ())).generate(chat()).unwrap();
    assert_eq!(std::thread::spawn(move || Iterator::count(stream)).join().unwrap(), 31);
}

#[test]
fn a_full_queue_is_busy_until_a_stream_is_dropped() {
    let model = tiny(|options| (options.parallel, options.max_queue) = (1, 1));
    let endless = || with(request(&[5], 8000), |request| request.logprobs = None);
    let running = model.generate(endless()).unwrap();
    let _queued = model.generate(endless()).unwrap();
    assert_eq!(model.generate(endless()).err(), Some(Error::Busy));
    drop(running);
    wait_until("the dropped stream has left", || model.snapshot().cancelled == 1);
    assert!(model.generate(endless()).is_ok());
}

#[test]
fn a_bad_request_is_an_error_before_any_event() {
    let model = tiny(|options| options.window = Some(64));
    let error = model.generate(request(&prompt(1, 65), 1)).unwrap_err();
    assert!(matches!(error, Error::PromptTooLong { tokens: 65, window: 64, .. }), "{error:?}");
    for (request, words) in [
        (request(&[], 1), "empty"),
        (request(&[5, 320], 1), "320 is outside"),
        (with(chat(), |request| request.slot = Some(4)), "no slot 4"),
        (with(chat(), |request| request.sampling.top_p = Some(2.0)), "top_p"),
        (with(chat(), |request| request.stop = vec!["x".into(); 257]), "257 stop strings"),
    ] {
        let error = model.generate(request).unwrap_err();
        assert!(matches!(&error, Error::Invalid(message) if message.contains(words)), "{error:?}");
    }
    assert_eq!(model.snapshot().queued + model.snapshot().running, 0);
}

#[test]
fn a_request_runs_in_its_own_window_if_that_is_trained_and_fits() {
    let model = tiny(|options| (options.window, options.parallel) = (Some(32), 1));
    for (asked, window) in [(Some(12), 12), (None, 32), (Some(200), 200)] {
        let summary = answer(&model, with(request(&prompt(1, 10), 999), |request| request.window = asked)).1;
        assert_eq!((summary.window, summary.generated_tokens, summary.finish), (window, window - 10, Finish::Length));
    }
    let vast = with(request(&[5], 1), |request| request.window = Some(usize::MAX));
    assert_eq!(answer(&model, vast.clone()).1.window, 8192);

    let capped = tiny(|options| options.kv_memory = Some(3 * model.plan().page_bytes));
    assert_eq!(capped.plan().window, 96);
    let error = capped.generate(vast).unwrap_err();
    assert!(matches!(&error, Error::OutOfMemory(message) if message.contains("at most 96")), "{error:?}");
    assert_eq!(answer(&capped, request(&[5], 999)).1.generated_tokens, 95);
}

#[test]
fn options_that_cannot_work_are_refused_by_the_plan_and_the_load_alike() {
    let folder = fixtures::model("qwen2-48");
    type Change = fn(&mut Options);
    let changes: [(Change, &str); 4] = [
        (|options| options.window = Some(1 << 30), "(-c "),
        (|options| options.kv_memory = Some(1), "--kv-memory"),
        (|options| options.parallel = 0, "parallel streams is 0"),
        (|options| options.batch_size = usize::MAX, "batch size"),
    ];
    for (change, words) in changes {
        let mut options = Options::default();
        let name = folder.to_str().unwrap();
        change(&mut options);
        for error in [Plan::of(name, &options).unwrap_err(), Model::load(name, options).unwrap_err()] {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
    assert!(matches!(Model::load("./no/such/model", Options::default()), Err(Error::NotFound(_))));
}

#[test]
fn a_saved_slot_that_is_foreign_missing_or_too_long_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let model = tiny(|options| options.window = Some(64));
    let save = |name: &str, other: Model, len| {
        answer(&other, request(&prompt(2, len), 1));
        other.save_slot(0, folder.path().join(name)).unwrap();
    };
    save("foreign", tiny(|options| options.quant = Some(Quant::F32)), 9);
    save("long", tiny(|_| ()), 65);
    answer(&model, request(&prompt(1, 40), 1));
    let errors = ["foreign", "long", "missing", ""].map(|name| model.restore_slot(0, folder.path().join(name)));
    let kinds = matches!(
        errors,
        [Err(Error::Corrupt(_)), Err(Error::Invalid(_)), Err(Error::NotFound(_)), Err(Error::Corrupt(_))]
    );
    assert!(kinds, "{errors:?}");
    assert_eq!([model.erase_slot(0), model.erase_slot(0)], [Ok(40), Ok(0)]);
}

#[test]
fn suppressed_tokens_are_never_generated_from_a_folder_or_its_conversion() {
    let recipe = fixtures::Recipe::of("llama3");
    let [likeliest, second] = [0, 1].map(|rank| recipe.case.generated[0][rank].0);
    let folder = tempfile::tempdir().unwrap();
    recipe.write(folder.path(), 1);
    // An id beyond the vocabulary is ignored.
    let settings = format!(r#"{{"suppress_tokens": [{likeliest}, 258883]}}"#);
    std::fs::write(folder.path().join("generation_config.json"), settings).unwrap();
    let file = folder.path().join("m.gguf");
    let [from, to] = [folder.path(), &file].map(|path| path.to_str().unwrap());
    tallow_tests::command::run(&["convert", from, to, "--quant", "f32"], "").success();
    for model in [from, to] {
        let model = load(model, |options| options.quant = Some(tallow::Quant::F32));
        assert_eq!(answer(&model, recipe.request()).0[0].id, second);
    }
}
