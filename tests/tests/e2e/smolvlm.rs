//! SmolVLM-256M-Instruct against transformers: see `tests/oracles/vision.py`.

use std::sync::{Arc, Mutex};

use serde::Deserialize;
use tallow::{Message, Observer, Options, Quant, Request, Sampling};
use tallow_tests::fixtures::{self, picture};
use tallow_tests::library::load;

#[derive(Deserialize)]
struct Expected {
    answers: Vec<Answer>,
    every_ninth_row: Vec<Vec<f32>>,
}

#[derive(Deserialize)]
struct Answer {
    picture: String,
    question: String,
    prompt_tokens: usize,
    text: String,
}

fn ask(name: &str, question: &str) -> Request {
    let mut message = Message::user("");
    message.push_image(picture(name));
    message.content += question;
    let mut request = Request::chat([message]);
    (request.sampling, request.max_tokens) = (Sampling::greedy(), Some(16));
    request
}

fn assert_matches(name: &str, projector: Option<&str>) {
    let expected: Expected = fixtures::read("smolvlm-256m.json");
    let set =
        |options: &mut Options| (options.quant, options.projector) = (Some(Quant::F32), projector.map(Into::into));
    let model = load(name, set);
    // A picture takes long, and is cut up alike from either kind of file.
    let pictures = if projector.is_some() { 1 } else { expected.answers.len() };
    for Answer { picture, question, prompt_tokens, text } in expected.answers.into_iter().take(pictures) {
        let stream = model.generate(ask(&picture, &question)).unwrap();
        assert_eq!((stream.prompt().len(), stream.text().unwrap()), (prompt_tokens, text));
    }

    // The projector's output is that of the op after the merge.
    let heard = Arc::new(Mutex::new(("", Vec::new())));
    let shared = heard.clone();
    let mut observer = Observer::new(move |run| {
        let (last, output) = &mut *shared.lock().unwrap();
        if std::mem::replace(last, run.op) == "merge" {
            output.extend(run.output);
        }
    });
    observer.tensors = true;
    let model = load(name, |options| {
        set(options);
        (options.image_max_tokens, options.observer) = (Some(64), Some(observer));
    });
    model.generate(ask("tile", "")).unwrap().text().unwrap();
    let output: &[f32] = &heard.lock().unwrap().1;
    assert_eq!(output.len(), 64 * 576);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    for (ours, theirs) in output.chunks(576).step_by(9).zip(&expected.every_ninth_row) {
        let cosine = dot(ours, theirs) / (dot(ours, ours) * dot(theirs, theirs)).sqrt();
        println!("cosine {cosine}");
        assert!(cosine >= 0.9999, "{cosine}");
    }
}

#[test]
#[ignore = "needs HuggingFaceTB/SmolVLM-256M-Instruct from the hub"]
fn matches_transformers_from_safetensors() {
    assert_matches("HuggingFaceTB/SmolVLM-256M-Instruct", None);
}

#[test]
#[ignore = "needs HuggingFaceTB/SmolVLM-256M-Instruct as TALLOW_TEST_VLM_GGUF and TALLOW_TEST_VLM_PROJECTOR"]
fn matches_transformers_from_gguf() {
    let [model, projector] =
        ["GGUF", "PROJECTOR"].map(|part| std::env::var(format!("TALLOW_TEST_VLM_{part}")).expect(part));
    assert_matches(&model, Some(&projector));
}
