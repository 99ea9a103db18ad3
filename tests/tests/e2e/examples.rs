//! The library's examples, run on tiny models.

use tallow::Role;
use tallow_tests::fixtures;
use tallow_tests::retrieval::Retriever;

#[allow(dead_code)]
#[path = "../../../runtime/examples/async_stream.rs"]
mod async_stream;
#[allow(dead_code)]
#[path = "../../../runtime/examples/chat.rs"]
mod chat;
#[allow(dead_code)]
#[path = "../../../runtime/examples/custom_sampler.rs"]
mod custom_sampler;
#[allow(dead_code)]
#[path = "../../../runtime/examples/embeddings.rs"]
mod embeddings;
#[allow(dead_code)]
#[path = "../../../runtime/examples/rollouts.rs"]
mod rollouts;
#[allow(dead_code)]
#[path = "../../../runtime/examples/tool_loop.rs"]
mod tool_loop;

fn model() -> String {
    fixtures::model("llama3").to_str().unwrap().to_owned()
}

#[tokio::test]
async fn both_kinds_of_stream_answer() {
    chat::run(&model()).unwrap();
    let [first, second] = async_stream::run(&model()).await.unwrap();
    assert_ne!(first, second);
}

#[test]
fn the_tool_loop_answers_the_call_that_it_forces() {
    let messages = tool_loop::run(&model()).unwrap();
    assert_eq!(messages[1].calls[0].name, "temperature");
    assert!(messages[2].role == Role::Tool && messages[2].content.ends_with("°C"));
    assert_eq!(messages[3].role, Role::Assistant);
}

#[test]
fn each_text_gets_a_cosine() {
    let embedder = Retriever::named("mpnet");
    let cosines = embeddings::run(embedder.folder.to_str().unwrap()).unwrap();
    assert!(cosines.len() == 3 && cosines.iter().all(|cosine| cosine.abs() < 1.0), "{cosines:?}");
}

#[test]
fn the_custom_sampler_keeps_its_rule() {
    let story = custom_sampler::run(&model()).unwrap();
    assert!(story.len() > 20 && !story.contains(['e', 'E']), "{story}");
}

#[test]
fn rollouts_are_scored_again_to_the_same_bits() {
    // The example asserts that itself.
    rollouts::run(&model()).unwrap();
}
