//! Tokenizers and templates from transformers folders. The `tokenizers` crate is the reference.

use rand::{SeedableRng, rngs::StdRng};
use serde_json::{Value as Json, json};
use tokenizers::{
    AddedToken,
    models::{TrainerWrapper, bpe::BpeTrainer},
    pre_tokenizers::byte_level::ByteLevel,
};

use super::*;

fn load(files: &[(&str, String)]) -> Result<Text> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, content)| std::fs::write(folder.path().join(name), content).unwrap());
    Text::load(&Source::open(folder.path())?, None)
}

fn small_file() -> Json {
    let added = |id, content, special| json!({"id": id, "content": content, "special": special});
    json!({
        "added_tokens": [added(2, "<s>", true), added(3, "</s>", true), added(4, "<x>", false), added(5, "<y>", true), added(6, "<|user|>", false)],
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []},
    })
}

fn load_small(others: &[(&str, Json)]) -> Result<Text> {
    let files = [("tokenizer.json", small_file())].into_iter().chain(others.iter().cloned());
    load(&files.map(|(name, json)| (name, json.as_str().map_or(json.to_string(), String::from))).collect::<Vec<_>>())
}

/// A tokenizer with the stages of `shape`, whose merges are learned with no splitting, so that they cross every place
/// where a word might wrongly fail to end.
fn trained(shape: &Json) -> String {
    let mut rng = StdRng::seed_from_u64(0);
    let byte_level = shape.to_string().contains("ByteLevel");
    let respell = match byte_level {
        true => json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}),
        false => json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": false}),
    };
    let empty = json!({"pre_tokenizer": respell, "model": {"type": "BPE", "vocab": {}, "merges": []}});
    let mut tokenizer: tokenizers::Tokenizer = empty.to_string().parse().unwrap();
    let alphabet = if byte_level { ByteLevel::alphabet().into_iter().collect() } else { Default::default() };
    let trainer = BpeTrainer::builder().show_progress(false).vocab_size(1500).initial_alphabet(alphabet).build();
    let corpus: Vec<_> = (0..1000).map(|_| awkward_text(&mut rng, 20).replace(['🦙', '\u{1}'], "")).collect();
    tokenizer.train(&mut TrainerWrapper::from(trainer), corpus.iter()).unwrap();

    let mut file = serde_json::to_value(&tokenizer).unwrap();
    let vocab = file["model"]["vocab"].as_object_mut().unwrap();
    for spelling in (0..256).map(|byte| format!("<0x{byte:02X}>")).chain(["<unk>".into(), "Theab".into()]) {
        vocab.insert(spelling, vocab.len().into());
    }
    for (key, value) in shape.as_object().unwrap() {
        *(if key.ends_with("izer") { &mut file[key] } else { &mut file["model"][key] }) = value.clone();
    }
    let mut tokenizer: tokenizers::Tokenizer = file.to_string().parse().unwrap();
    let special = |spelling: &str| AddedToken::from(spelling, true);
    tokenizer.add_special_tokens([special("<s>"), special("<r>").rstrip(true), special("<l>").lstrip(true)]).unwrap();
    tokenizer.add_tokens([AddedToken::from("<added>", false).normalized(false)]).unwrap();
    tokenizer.to_string(false).unwrap()
}

#[track_caller]
fn assert_agrees_with_the_library(file: String) {
    let reference: tokenizers::Tokenizer = file.parse().unwrap();
    let text = load(&[("tokenizer.json", file)]).unwrap();
    let mut rng = StdRng::seed_from_u64(1);
    for marker in ["", "<s>", "<r>", "<l>", "<added>", "\nTheab\n"].into_iter().cycle().take(600) {
        let input = awkward_text(&mut rng, 8) + marker + &awkward_text(&mut rng, 20);
        assert_eq!(text.encode(&input, false, true), reference.encode(&*input, false).unwrap().get_ids(), "{input:?}");
    }
}

fn sequence(stages: &[Json]) -> Json {
    json!({"type": "Sequence", "pretokenizers": stages})
}

#[test]
fn byte_level_pipelines_agree_with_the_library() {
    let bytes = |prefix, regex| json!({"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": true, "use_regex": regex});
    let split = |regex, behavior, invert| json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert});
    let digits = |individual| json!({"type": "Digits", "individual_digits": individual});
    let llama3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let punctuation = json!({"type": "Punctuation", "behavior": "Contiguous"});
    for shape in [
        json!({"pre_tokenizer": bytes(true, true)}),
        json!({"pre_tokenizer": sequence(&[digits(true), bytes(false, true)])}),
        json!({"pre_tokenizer": sequence(&[split(llama3, "Isolated", false), bytes(false, false)]), "ignore_merges": true, "normalizer": {"type": "NFC"}}),
        json!({"pre_tokenizer": sequence(&[split(r"\S+|\n", "Removed", true), split("b", "MergedWithNext", false), bytes(false, false)])}),
        json!({"pre_tokenizer": sequence(&[punctuation, bytes(false, true), digits(false)])}),
    ] {
        assert_agrees_with_the_library(trained(&shape));
    }
}

#[test]
fn sentencepiece_pipelines_agree_with_the_library() {
    let metaspace =
        |scheme, split| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split});
    let legacy = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]});
    for shape in [
        json!({"pre_tokenizer": null, "normalizer": legacy, "byte_fallback": true, "unk_token": "<unk>"}),
        json!({"pre_tokenizer": metaspace("first", false), "unk_token": "<unk>", "fuse_unk": true}),
        json!({"pre_tokenizer": metaspace("always", true), "unk_token": "<unk>", "normalizer": {"type": "Lowercase"}}),
        json!({"pre_tokenizer": metaspace("never", true), "unk_token": "<unk>"}),
    ] {
        assert_agrees_with_the_library(trained(&shape));
    }
}

#[test]
fn a_unigram_model_works_and_makes_no_control_token_of_plain_text() {
    let special = json!({"id": 1, "content": "<s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let vocab = ["<unk>", "<s>", "▁", "a", "b", "ab", "▁the", "<", "s", ">"].map(|piece| json!([piece, -1.0]));
    let file = json!({
        "added_tokens": [special],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": vocab},
    });
    let text = load(&[("tokenizer.json", file.to_string())]).unwrap();
    assert_eq!(pieces(&text, &text.encode("<s>", false, false)), [" ", "<", "s", ">"]);
    assert_agrees_with_the_library(file.to_string());
}

#[test]
fn every_file_that_declares_an_end_is_heard() {
    let text = load_small(&[
        (
            "tokenizer_config.json",
            json!({"eos_token": {"content": "</s>"}, "added_tokens_decoder": {"8": {"content": "<|im_end|>"}}}),
        ),
        ("generation_config.json", json!({"eos_token_id": [4, 999]})),
        ("config.json", json!({"eos_token_id": 5})),
    ]);
    let text = text.unwrap();
    assert_eq!((text.ends(), text.eos(), text.len()), (&[3, 4, 5, 8][..], Some(3), 9));
    assert!(text.is_control(6), "a marker that the file forgot to call special");
}

#[test]
fn bos_is_added_if_the_post_processor_or_the_config_asks() {
    let bos = |files: &[(&str, Json)]| load_small(files).unwrap().encode("a", true, true);
    let mut file = small_file();
    file["post_processor"] = json!({"type": "Sequence", "processors": [
        {"type": "ByteLevel"},
        {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    ]});
    assert_eq!(bos(&[("tokenizer.json", file)]), [2, 0]);
    assert_eq!(bos(&[("tokenizer_config.json", json!({"bos_token": "<s>", "add_bos_token": true}))]), [2, 0]);
    assert_eq!(bos(&[("tokenizer_config.json", json!({"bos_token": "<s>"}))]), [0]);
}

#[test]
fn the_template_is_found_wherever_transformers_keeps_it() {
    let render =
        |files: &[(&str, Json)]| load_small(files).unwrap().render(&Chat::new([Message::user("")])).unwrap().text;
    let config = |template| ("tokenizer_config.json", json!({"chat_template": template}));
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]);
    let tokens = ("special_tokens_map.json", json!({"eos_token": "</s>"}));
    assert_eq!(render(&[config(json!("a{{ eos_token }}{{ bos_token }}")), tokens]), "a</s>");
    assert_eq!(render(&[config(named)]), "listed");
    assert_eq!(render(&[config(json!("old")), ("chat_template.jinja", json!("\u{feff}a\r\nb\r\n"))]), "a\nb");
    assert_eq!(render(&[("chat_template.json", json!({"chat_template": "processor"}))]), "processor");
}

#[test]
fn a_folder_that_cannot_be_used_says_why() {
    assert_fails(load(&[("config.json", "{}".into())]), "has no tokenizer.json");
    assert_fails(load(&[("tokenizer.json", small_file().to_string()[..60].into())]), "tokenizer.json is cut short");
    assert_fails(load_small(&[("tokenizer_config.json", json!("[]"))]), "tokenizer_config.json is corrupt");
    for (key, value, words) in [
        ("model", json!({"vocab": {"a": 4_000_000_000u32}, "merges": []}), "one has the id 4000000000"),
        ("model", json!({"type": "Unigram", "vocab": [["a", 0.0]]}), "tokenizer.json is corrupt"),
        ("model", json!(7), "tokenizer.json is corrupt"),
        ("normalizer", json!({"type": "Precompiled", "precompiled_charsmap": "?"}), "step of type \"Precompiled\""),
        ("pre_tokenizer", json!({"type": "Novel"}), "step of type \"Novel\""),
        ("pre_tokenizer", json!({"type": "Split", "pattern": {"Regex": "a(?=b)"}}), "expression \"a(?=b)\""),
    ] {
        let mut file = small_file();
        file[key] = value;
        assert_fails(load_small(&[("tokenizer.json", file)]), words);
    }
}

#[test]
fn tiktoken_joins_the_pair_that_spells_the_lowest_rank() {
    use base64::Engine;

    let tokens = (0..=255).map(|byte| vec![byte]).chain(["bc", "ab", "cd", "abc"].map(Vec::from));
    let lines =
        tokens.zip(0..).map(|(token, rank)| format!("{} {rank}\r\n", base64::prelude::BASE64_STANDARD.encode(token)));
    let settings =
        json!({"added_tokens_decoder": {"261": {"content": "[EOS]", "special": true}}, "eos_token": "[EOS]"});
    let mut files = [
        ("tiktoken.model", lines.collect()),
        ("tokenizer_config.json", settings.to_string()),
        ("config.json", r#"{"eos_token_id": 263}"#.into()),
    ];
    let text = load(&files).unwrap();
    assert!(text.is_end(263) && !text.is_end(262));
    assert_eq!((text.encode("abcd[EOS]", true, true), text.eos()), (vec![259, 100, 261], Some(261)));
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, content)| std::fs::write(folder.path().join(name), content).unwrap());
    let converted = Text::ranked_vocabulary(folder.path(), 300).unwrap().unwrap();
    assert_eq!(Text::from_gguf(&converted, None).unwrap().len(), 300);
    files[0].1 = "YQ== 1".into();
    assert_fails(load(&files), "rank");
}

#[test]
fn tekken_puts_its_ranked_tokens_after_the_control_tokens() {
    use base64::Engine;

    // The last is beyond the size that the model has.
    let tokens = (0..=255).map(|byte| vec![byte]).chain(["bc", "ab", "abc", "12", "abcd"].map(Vec::from));
    let ranked = |(token, rank)| json!({"rank": rank, "token_bytes": base64::prelude::BASE64_STANDARD.encode(token)});
    let mut file = json!({
        "config": {"pattern": r"\p{L}+|\p{N}|\s+", "default_vocab_size": 30 + 260, "default_num_special_tokens": 30},
        "vocab": Vec::from_iter(tokens.zip(0..).map(ranked)),
    });
    let text = load(&[("tekken.json", file.to_string())]).unwrap();
    let [abc, d, one, two] = [258, 100, 49, 50].map(|rank| 30 + rank);
    assert_eq!(text.encode("[INST]abcd12</s>", true, true), [1, 3, abc, d, one, two, 2]);
    assert!(text.is_end(2) && text.len() == 290);
    assert!(text.render(&Chat::new([Message::user("Hi")])).unwrap().text.ends_with("[INST]Hi[/INST]"));

    file["special_tokens"] = json!([{"rank": 7, "token_str": "[THINK]"}]);
    assert_eq!(load(&[("tekken.json", file.to_string())]).unwrap().encode("[THINK]", false, true), [7]);
    file["vocab"][5]["rank"] = 6.into();
    assert_fails(load(&[("tekken.json", file.to_string())]), "rank 5");
}
