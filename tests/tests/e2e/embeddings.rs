//! Embeddings and reranking, against what `tests/oracles/embeddings.py` had sentence-transformers compute, and
//! `tests/oracles/tiny_bert.py` transformers.

use std::path::Path;

use base64::Engine;
use serde_json::{Value, json};
use tallow::{Device, Inputs, Quant};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::load;
use tallow_tests::server::Server;
use tallow_tests::{items, with};
use tempfile::TempDir;

const EMBEDDER: &str = "sentence-transformers/all-MiniLM-L6-v2";
const RERANKER: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";

fn expected<T: serde::de::DeserializeOwned>(key: &str) -> T {
    serde_json::from_value(fixtures::read::<Value>("embeddings.json")[key].take()).unwrap()
}

fn of_tiny_bert<T: serde::de::DeserializeOwned>(key: &str) -> T {
    serde_json::from_value(fixtures::read::<Value>("tiny-bert.json")[key].take()).unwrap()
}

/// A random BERT in a folder of its own. `kind` is `embedder` or `reranker`.
fn tiny_bert(kind: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    of_tiny_bert::<Recipe>(kind).write(folder.path(), 1);
    write_json(folder.path(), "tokenizer.json", of_tiny_bert("tokenizer"));
    write_json(folder.path(), "tokenizer_config.json", json!({"cls_token": "[CLS]", "sep_token": "[SEP]"}));
    if kind == "embedder" {
        write_pooling(folder.path(), "mean_tokens");
        write_json(folder.path(), "sentence_bert_config.json", json!({"max_seq_length": 256}));
    }
    folder
}

fn write_json(folder: &Path, name: &str, json: Value) {
    std::fs::write(folder.join(name), json.to_string()).unwrap();
}

/// Makes a model's folder one of sentence-transformers.
fn write_pooling(folder: &Path, pooling: &str) {
    std::fs::create_dir(folder.join("1_Pooling")).unwrap();
    write_json(folder, "modules.json", json!([{"type": "models.Transformer"}, {"type": "models.Pooling"}]));
    let modes = json!({format!("pooling_mode_{pooling}"): true, "pooling_mode_cls_token": false});
    write_json(folder, "1_Pooling/config.json", modes);
}

fn inputs() -> Inputs {
    let mut inputs = Inputs::new(expected::<Vec<String>>("texts"));
    inputs.truncate = true;
    inputs
}

#[track_caller]
fn assert_close(ours: &[Vec<f32>], theirs: Vec<Vec<f32>>) {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let cosines = Vec::from_iter(ours.iter().zip(&theirs).map(|(a, b)| dot(a, b) / dot(b, b).sqrt()));
    println!("{cosines:?}");
    assert!(ours.len() == theirs.len() && cosines.iter().all(|cosine| (cosine - 1.0).abs() < 1e-4), "{cosines:?}");
}

/// Embeds and ranks the texts on each executor. A score may be off by `tolerance`.
fn assert_embeds_and_ranks(embedder: &Path, vectors: Vec<Vec<f32>>, reranker: &Path, scores: Vec<f32>, tolerance: f32) {
    for device in [Device::Cpu, Device::CandleCpu] {
        let run = |name, inputs| {
            Vec::from_iter(load(name, |options| options.device = device).embed(inputs).unwrap().map(Result::unwrap))
        };
        assert_close(&run(embedder, inputs()), vectors.clone());
        let mut pairs = inputs();
        pairs.query = Some(expected("query"));
        let ours = run(reranker, pairs).concat();
        println!("{device}: {ours:?}, {scores:?}");
        assert_eq!(ours.len(), scores.len());
        assert!(ours.iter().zip(&scores).all(|(a, b)| (a - b).abs() < tolerance), "{ours:?}");
    }
}

#[test]
fn a_tiny_bert_embeds_and_ranks_as_transformers_does() {
    let [embedder, reranker] = ["embedder", "reranker"].map(tiny_bert);
    assert_embeds_and_ranks(embedder.path(), of_tiny_bert("vectors"), reranker.path(), of_tiny_bert("scores"), 0.001);
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn on_cuda_a_tiny_bert_embeds_as_transformers_does_whole_and_split() {
    let embedder = tiny_bert("embedder");
    for gpu_layers in [None, Some(2)] {
        let model = load(embedder.path(), |options| {
            crate::cuda::on_gpu(options);
            options.gpu_layers = gpu_layers;
        });
        assert_close(&Vec::from_iter(model.embed(inputs()).unwrap().map(Result::unwrap)), of_tiny_bert("vectors"));
    }
}

#[test]
#[ignore = "needs all-MiniLM-L6-v2 and ms-marco-MiniLM-L6-v2 from the hub"]
fn minilm_embeds_and_ranks_as_sentence_transformers_does() {
    assert_embeds_and_ranks(EMBEDDER.as_ref(), expected("minilm"), RERANKER.as_ref(), expected("scores"), 0.01);
}

#[test]
fn a_decoder_embeds_by_its_last_token_or_the_mean_in_steps_and_from_the_cache() {
    for pooling in ["lasttoken", "mean_tokens"] {
        let mut recipe = Recipe::of("qwen3");
        let folder = tempfile::tempdir().unwrap();
        recipe.renamed = vec![("model.", "")];
        recipe.write(folder.path(), 1);
        write_pooling(folder.path(), pooling);
        for device in [Device::Cpu, Device::CandleCpu] {
            let model = load(&folder, |options| {
                (options.quant, options.batch_size, options.device) = (Some(Quant::F32), 50, device)
            });
            (0..2).for_each(|_| {
                assert_close(&Vec::from_iter(model.embed(inputs()).unwrap().map(Result::unwrap)), expected(pooling))
            });
        }
    }
}

#[test]
fn each_route_embeds_cuts_and_refuses_as_its_api_says() {
    let tiny = fixtures::model("llama-1");
    let [embedder, reranker] = ["embedder", "reranker"].map(tiny_bert);
    let others = ["-m", reranker.path().to_str().unwrap(), "-a", "r", "-m", tiny.to_str().unwrap(), "-a", "chat"];
    let server = Server::start(embedder.path(), &[&["-a", "e", "--max-queue", "40"], &others[..]].concat());
    let texts = expected::<Vec<String>>("texts");
    let floats = |vector: &Value| serde_json::from_value::<Vec<f32>>(vector.clone()).unwrap();
    let ollama = server.ok("/api/embed", &json!({"model": "e", "input": texts}));
    let vectors = Vec::from_iter(items(&ollama["embeddings"]).iter().map(floats));
    assert_close(&vectors, of_tiny_bert("vectors"));

    // Among many others, and beside a chat, an input has the bits that it has alone.
    let ask = json!({"model": "e", "input": texts[0]});
    let mut many = Vec::from_iter((0..2048).map(|index| format!("{index} ").repeat(48)));
    many[1000] = texts[0].clone();
    let batch = std::thread::scope(|scope| {
        let batch = scope
            .spawn(|| server.ok("/v1/embeddings", &with(&ask, json!({"input": many, "encoding_format": "base64"}))));
        server.ok("/completion", &json!({"model": "chat", "prompt": "Hi", "n_predict": 2}));
        assert!(!batch.is_finished());
        batch.join().unwrap()
    });
    let bytes = base64::prelude::BASE64_STANDARD.decode(batch["data"][1000]["embedding"].as_str().unwrap()).unwrap();
    assert!(items(&batch["data"]).len() == 2048 && bytes == bytemuck::cast_slice::<f32, u8>(&vectors[0]));

    let unit = |vector: &[f32]| vector[0] / vector.iter().map(|value| value * value).sum::<f32>().sqrt();
    let short = floats(&server.ok("/v1/embeddings", &with(&ask, json!({"dimensions": 8})))["data"][0]["embedding"]);
    let raw = floats(&server.ok("/api/embeddings", &json!({"model": "e", "prompt": texts[0]}))["embedding"]);
    assert!(short.len() == 8 && (short[0] - unit(&vectors[0][..8])).abs() < 1e-6);
    assert!(raw != vectors[0] && (unit(&raw) - vectors[0][0]).abs() < 1e-6);

    // transformers scores the first text highest.
    let documents = [&texts[1], &texts[0], &texts[2]];
    let rank = json!({"model": "r", "query": expected::<String>("query"), "documents": documents, "top_n": 1});
    assert_eq!(
        items(&server.ok("/v1/rerank", &rank)["results"]).iter().map(|one| &one["index"]).collect::<Vec<_>>(),
        [1]
    );
    for (path, body, words) in [
        ("/v1/embeddings", with(&ask, json!({"input": texts})), "256"),
        ("/api/embed", with(&ask, json!({"input": texts, "truncate": false})), "256"),
        ("/v1/embeddings", with(&ask, json!({"input": [[1, 9999999]]})), "9999999"),
        ("/v1/embeddings", with(&ask, json!({"dimensions": 65})), "64"),
        ("/v1/embeddings", with(&ask, json!({"model": "chat"})), "embedding model"),
        ("/v1/rerank", with(&rank, json!({"model": "e"})), "cross-encoder"),
        ("/completion", json!({"model": "e", "prompt": "Hi"}), "chat model"),
    ] {
        assert!(server.post(path, &body).json(400).to_string().contains(words), "{words}");
    }
}
