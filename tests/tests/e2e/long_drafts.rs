//! Drafts that need several new pages at once.

use serde_json::json;
use tallow_tests::server::Server;
use tallow_tests::{fixtures, items};

#[test]
fn a_draft_that_gets_only_some_of_its_pages_changes_no_answer_of_a_sliding_window_model() {
    let model = fixtures::model("gemma3");
    // Whether a draft meets the last free page depends on where the answers begin in a page.
    let answers = |flags: &[&str]| {
        let server = Server::start(&model, flags);
        Vec::from_iter([1, 2, 9, 17, 25].map(|len| {
            let ask = json!({
                "prompt": vec![70; len], "n": 2, "n_predict": 400, "logit_bias": [[70, 100]], "temperature": 0,
                "n_probs": 2,
            });
            let choices = server.ok("/completion", &ask);
            Vec::from_iter(items(&choices).iter().map(|choice| choice["completion_probabilities"].clone()))
        }))
    };
    let undrafted = answers(&["-c", "448"]);
    assert_eq!(items(&undrafted[0][1]).len(), 400);
    // One choice needs up to 224 KiB of KV pages. Equal choices share full pages, so only the smaller pools run out.
    for pool in ["448K", "256K", "240K"] {
        let drafted = answers(&["-c", "448", "--kv-memory", pool, "--spec-type", "ngram", "--draft-max", "64"]);
        assert!(drafted == undrafted, "drafts changed an answer in a pool of {pool}");
    }
}
