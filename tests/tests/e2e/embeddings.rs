//! Embeddings and reranking, against what `tests/oracles/embeddings.py` and `tests/oracles/retrieval_models.py` had
//! sentence-transformers compute.

use std::path::{Path, PathBuf};

use base64::Engine;
use candle_core::quantized::gguf_file;
use serde_json::{Value, json};
use tallow::{Device, Quant};
use tallow_tests::command::run;
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::{answer, load, request};
use tallow_tests::retrieval::{Retriever, distance, embed, inputs};
use tallow_tests::server::Server;
use tallow_tests::{gguf, items, with};

fn expected<T: serde::de::DeserializeOwned>(key: &str) -> T {
    serde_json::from_value(fixtures::read::<Value>("embeddings.json")[key].take()).unwrap()
}

/// Makes a model's folder one of sentence-transformers.
fn write_pooling(folder: &Path, pooling: &str) {
    let write = |name: &str, json: Value| std::fs::write(folder.join(name), json.to_string()).unwrap();
    std::fs::create_dir(folder.join("1_Pooling")).unwrap();
    write("modules.json", json!([{"type": "models.Transformer"}, {"type": "models.Pooling"}]));
    write("1_Pooling/config.json", json!({format!("pooling_mode_{pooling}"): true, "pooling_mode_cls_token": false}));
}

#[track_caller]
fn assert_close(ours: &[Vec<f32>], theirs: Vec<Vec<f32>>) {
    let distance = distance(ours, &theirs);
    println!("a cosine is {distance} from 1");
    assert!(distance < 1e-4, "a cosine is {distance} from 1");
}

#[test]
fn tiny_models_embed_and_rank_as_sentence_transformers_does() {
    for retriever in Retriever::all() {
        for device in [Device::Cpu, Device::CandleCpu] {
            retriever.assert_matches(&load(&retriever.folder, |options| {
                options.device = device;
                options.quant = Some(Quant::F32);
            }));
        }
    }
}

fn converted(retriever: &Retriever) -> PathBuf {
    let file = retriever.folder.with_extension("gguf");
    run(&["convert", retriever.folder.to_str().unwrap(), file.to_str().unwrap(), "--quant", "f32"], "").success();
    file
}

#[test]
fn they_do_so_when_converted_too() {
    for retriever in Retriever::all() {
        retriever.assert_matches(&load(converted(&retriever), |_| ()));
    }
}

#[test]
fn ollamas_embedding_gemma_declares_gemma3_and_still_sees_both_ways() {
    let retriever = Retriever::named("embedding-gemma");
    let file = converted(&retriever);
    gguf::edit(&file, |gguf::Contents { settings, tensors }| {
        settings.remove("gemma-embedding.attention.causal").unwrap();
        *settings =
            settings.iter().map(|(key, value)| (key.replace("gemma-embedding", "gemma3"), value.clone())).collect();
        settings.insert("general.architecture".into(), gguf_file::Value::String("gemma3".into()));
        for (usual, ollamas) in [("dense_2.weight", "dense.0.weight"), ("dense_3.weight", "dense.1.weight")] {
            let tensor = tensors.remove(usual).unwrap();
            tensors.insert(ollamas.into(), tensor);
        }
    });
    retriever.assert_matches(&load(file, |_| ()));
}

#[test]
fn xlm_roberta_finds_its_unknown_token_where_the_file_does_not_name_it() {
    let retriever = Retriever::named("xlm-roberta");
    let file = converted(&retriever);
    gguf::edit(&file, |contents| assert!(contents.settings.remove("tokenizer.ggml.unknown_token_id").is_some()));
    retriever.assert_matches(&load(file, |_| ()));
}

#[test]
fn a_damaged_map_of_characters_is_refused() {
    let retriever = Retriever::named("xlm-roberta");
    // These are in the trie's length, and in the offset of its root.
    for byte in [0, 7] {
        let file = converted(&retriever);
        gguf::edit(&file, |contents| {
            let map = contents.settings.get_mut("tokenizer.ggml.precompiled_charsmap");
            let Some(gguf_file::Value::Array(map)) = map else { panic!("there is no map") };
            map[byte] = gguf_file::Value::U8(0x7F);
        });
        run(&["tokenize", file.to_str().unwrap()], "Hi").assert_failure(&["precompiled_charsmap is damaged"]);
    }
}

#[test]
fn an_early_qwen3_embedding_pools_the_end_token_that_it_does_not_ask_for() {
    let retriever = Retriever::named("qwen3-embedding");
    let file = converted(&retriever);
    gguf::edit(&file, |contents| {
        contents.settings.remove("tokenizer.ggml.add_eos_token").unwrap();
        contents.settings.insert("tokenizer.ggml.eos_token_id".into(), gguf_file::Value::U32(2));
    });
    retriever.assert_matches(&load(file, |_| ()));
}

#[test]
fn an_input_has_the_same_bits_alone_among_others_and_again() {
    for retriever in Retriever::all() {
        let [lone, shared] = [1, 3].map(|threads| {
            load(&retriever.folder, |options| {
                options.quant = Some(Quant::Q8_0);
                options.threads = Some(threads);
            })
        });
        let mut alone = Vec::new();
        for text in retriever.inputs().texts {
            let mut one = retriever.inputs();
            one.texts = vec![text];
            alone.extend(embed(&lone, one));
        }
        for _ in 0..2 {
            assert!(embed(&shared, retriever.inputs()) == alone, "{:?}", retriever.folder);
        }
    }
}

#[test]
fn a_qwen3_reranker_still_generates() {
    let reranker = Retriever::named("qwen3-reranker");
    assert_eq!(answer(&load(&reranker.folder, |_| ()), request(&[5, 6, 7], 3)).0.len(), 3);
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn on_cuda_tiny_models_embed_as_sentence_transformers_does() {
    // Between them they have every kernel, and the last is split.
    for (name, gpu_layers) in [("mpnet", None), ("embedding-gemma", None), ("bert", Some(2))] {
        let retriever = Retriever::named(name);
        retriever.assert_matches(&load(&retriever.folder, |options| {
            crate::cuda::on_gpu(options);
            options.quant = Some(Quant::F32);
            options.gpu_layers = gpu_layers;
        }));
    }
}

#[test]
#[ignore = "needs all-MiniLM-L6-v2 and ms-marco-MiniLM-L6-v2 from the hub"]
fn minilm_embeds_and_ranks_as_sentence_transformers_does() {
    let scores = Vec::from_iter(expected::<Vec<f32>>("scores").into_iter().map(|score| vec![score]));
    for device in [Device::Cpu, Device::CandleCpu] {
        let embedder = load("sentence-transformers/all-MiniLM-L6-v2", |options| options.device = device);
        assert_close(&embed(&embedder, inputs(false)), expected("minilm"));
        let reranker = load("cross-encoder/ms-marco-MiniLM-L6-v2", |options| options.device = device);
        // These scores are logits, which reach 10.
        assert!(distance(&embed(&reranker, inputs(true)), &scores) < 1e-3);
    }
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
            for _ in 0..2 {
                assert_close(&embed(&model, inputs(false)), expected(pooling));
            }
        }
    }
}

#[test]
fn each_route_embeds_cuts_and_refuses_as_its_api_says() {
    let tiny = fixtures::model("llama-1");
    let [embedder, reranker] = ["bert", "bert-reranker"].map(Retriever::named);
    let others = ["-m", reranker.folder.to_str().unwrap(), "-a", "r", "-m", tiny.to_str().unwrap(), "-a", "chat"];
    let server = Server::start(&embedder.folder, &[&["-a", "e", "--max-queue", "40"], &others[..]].concat());
    let texts = expected::<Vec<String>>("texts");
    let floats = |vector: &Value| serde_json::from_value::<Vec<f32>>(vector.clone()).unwrap();
    let ollama = server.ok("/api/embed", &json!({"model": "e", "input": texts}));
    let vectors = Vec::from_iter(items(&ollama["embeddings"]).iter().map(floats));
    assert_close(&vectors, embedder.outputs.clone());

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
