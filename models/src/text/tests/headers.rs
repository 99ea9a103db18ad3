//! Tokenizers from GGUF headers.

use rand::{SeedableRng, rngs::StdRng};

use super::*;

fn split(text: &Text, input: &str) -> Vec<String> {
    pieces(text, &text.encode(input, false, true))
}

#[test]
fn sentencepiece_merges_the_best_score_first_and_of_equals_the_leftmost() {
    let letters = [("a", 0.0), ("b", 0.0), ("c", 0.0)];
    let load = |pairs: &[(&str, f32)]| Header::sentencepiece(&[&letters, pairs].concat()).load(None).unwrap();
    assert_eq!(split(&load(&[("ab", -2.0), ("bc", -1.0)]), "abc"), [" ", "a", "bc"]);
    assert_eq!(split(&load(&[("ab", 2.0), ("bc", 1.0)]), "abc"), [" ", "ab", "c"]);
    assert_eq!(split(&load(&[("ab", -1.0), ("bc", 1.0)]), "abc"), [" ", "a", "bc"]);
    assert_eq!(split(&load(&[("aa", -1.0), ("▁aa", -2.0)]), "aaa"), [" aa", "a"]);
}

#[test]
fn sentencepiece_puts_a_space_before_each_run_and_decoding_takes_the_first_away() {
    let text = Header::sentencepiece(&[]).load(None).unwrap();
    assert_eq!(split(&text, "a</s>b"), [" ", "a", "</s>", " ", "b"]);
    assert_eq!(text.decode(&text.encode(" é🦙", false, true)), " é🦙");
    assert_eq!(text.decode(&text.encode("a", true, true)), "<s> a");
    assert_eq!(text.decode(&[3 + 0xc3, 99_999]), "\u{fffd}");

    let unmarked = Header::sentencepiece(&[]).with("ggml.add_space_prefix", Value::Bool(false)).load(None).unwrap();
    assert_eq!(split(&unmarked, "a"), ["a"]);
    assert_eq!(unmarked.decode(&unmarked.encode(" a", false, true)), " a");
}

#[test]
fn a_control_token_is_parsed_only_on_request_and_never_made_by_merging() {
    let text = Header::sentencepiece(&[("<s", 0.0)]).load(None).unwrap();
    assert_eq!(pieces(&text, &text.encode("<s><tool>", false, true)), ["<s>", "<tool>"]);
    assert_eq!(pieces(&text, &text.encode("<s><tool>", false, false)), [" ", "<s", ">", "<tool>"]);
}

#[test]
fn phi3_markers_swallow_the_white_space_after_them() {
    let mut header = Header::sentencepiece(&[]);
    header.0.insert("general.name".into(), Value::Text("Phi3".into()));
    assert_eq!(split(&header.load(None).unwrap(), "<|im_end|>\n a<s>\n"), ["<|im_end|>", " ", "a", "<s>", " ", "\n"]);
}

#[test]
fn bos_comes_once_and_only_where_the_model_wants_it() {
    let text = Header::sentencepiece(&[]).load(None).unwrap();
    assert_eq!(text.encode("", true, true), [1]);
    assert_eq!(text.encode("<s>a", true, true), text.encode("a", true, true));
    let without = Header::sentencepiece(&[]).with("ggml.add_bos_token", Value::Bool(false)).load(None).unwrap();
    assert_eq!(without.encode("", true, true), [0; 0]);
}

#[test]
fn a_turn_ends_at_every_declared_token_and_every_known_spelling() {
    let header = Header::byte_level("qwen2", &["<a>", "<b>", "<c>", "<|eot_id|>", "</s>"], &[]);
    let header = (header.with("ggml.eos_token_id", Value::Integer(256)))
        .with("ggml.eot_token_id", Value::Integer(257))
        .with("ggml.eom_token_id", Value::Integer(258))
        .with("ggml.bos_token_id", Value::Integer(u32::MAX.into()));
    let text = header.load(None).unwrap();
    assert_eq!((text.ends(), text.eos(), text.bos()), (&[256, 257, 258, 259][..], Some(256), None));
    assert!(text.is_end(259) && text.is_control(259) && !text.is_end(260));
}

#[test]
fn an_end_token_that_is_ordinary_text_stays_text() {
    let text = Header::byte_level("gpt-2", &[], &[]).with("ggml.eos_token_id", Value::Integer(0)).load(None).unwrap();
    assert_eq!((text.encode("!", false, false), text.is_end(0), text.is_control(0)), (vec![0], true, false));
}

#[test]
fn the_name_of_the_pre_tokenizer_decides_where_words_end() {
    let words = ["12", "123", "1234", "Ġ1", "aB", "xyz"];
    let merges = ["1 2", "12 3", "123 4", "Ġ 1", "a B"];
    for (pre, input, expected) in [
        ("gpt-2", "1234 1", &["1234", " 1"][..]),
        ("llama-bpe", "1234 1", &["123", "4", " ", "1"]),
        ("smollm", "12 1", &["1", "2", " ", "1"]),
        ("qwen2", "12aB", &["1", "2", "aB"]),
        ("tekken", "12aB", &["1", "2", "a", "B"]),
        ("llama-bpe", "xyz", &["xyz"]),
        ("dbrx", "xyz", &["x", "y", "z"]),
    ] {
        assert_eq!(split(&Header::byte_level(pre, &words, &merges).load(None).unwrap(), input), expected, "{pre}");
    }
}

#[test]
fn byte_level_text_survives_a_round_trip() {
    let text = Header::byte_level("deepseek-llm", &["ĠĠ", "ab"], &["Ġ Ġ", "a b"]).load(None).unwrap();
    let mut rng = StdRng::seed_from_u64(0);
    let every_byte: String = ('\0'..'\u{900}').collect();
    for input in (0..200).map(|_| awkward_text(&mut rng, 30)).chain([every_byte]) {
        assert_eq!(text.decode(&text.encode(&input, false, false)), input);
    }
}

#[test]
fn a_word_of_millions_of_characters_does_not_end_splitting() {
    let text =
        Header::byte_level("llama-bpe", &["aa", "ĠĠ", "12", "34"], &["a a", "Ġ Ġ", "1 2", "3 4"]).load(None).unwrap();
    for letter in ["a", " "] {
        let ids = text.encode(&(letter.repeat(2_000_001) + "1234"), false, false);
        assert_eq!(ids.len(), 1_000_004);
        assert_eq!(pieces(&text, &ids[1_000_000..]), [letter, "12", "3", "4"]);
    }
}

#[test]
fn a_header_that_cannot_be_used_says_why() {
    let spm = || Header::sentencepiece(&[]);
    assert_fails(Header::byte_level("novel", &[], &[]).load(None), "model.gguf uses the pre-tokenizer \"novel\"");
    assert_fails(spm().with("ggml.model", Value::Text("rwkv".into())).load(None), "the tokenizer \"rwkv\"");
    assert_fails(spm().with("ggml.scores", Value::Floats(vec![0.0])).load(None), "has 1 items for 264 tokens");
    assert_fails(spm().with("ggml.token_type", Value::Integers(vec![1])).load(None), "token_type has 1 items");
    assert_fails(spm().with("ggml.tokens", Value::Texts(vec![])).load(None), "its vocabulary is empty");
}

/// Word pieces as llama.cpp's converter spells them, after BERT's four control tokens: `##` is dropped, and any other
/// piece gains a `▁`.
fn word_pieces(pieces: &[&str]) -> Header {
    let controls = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"].map(|spelling| (spelling.to_owned(), 3));
    let spell = |piece: &str| piece.strip_prefix("##").map_or(format!("▁{piece}"), str::to_owned);
    let (tokens, types) = controls.into_iter().chain(pieces.iter().map(|piece| (spell(piece), 1))).unzip();
    Header(HashMap::new())
        .with("ggml.model", Value::Text("bert".into()))
        .with("ggml.tokens", Value::Texts(tokens))
        .with("ggml.token_type", Value::Integers(types))
        .with("ggml.unknown_token_id", Value::Integer(1))
        .with("ggml.bos_token_id", Value::Integer(2))
        .with("ggml.seperator_token_id", Value::Integer(3))
}

#[test]
fn every_word_piece_gets_the_spelling_that_its_folder_has() {
    let vocabulary = ["[unused0]", "[", "]", "see", "1", "#", "▁", "##[", "##]", "##1", "###", "##▁"];
    let text = word_pieces(&vocabulary).load(None).unwrap();
    assert_eq!(text.encode("see [1]", false, false), [7, 5, 8, 6]);
    assert_eq!(text.encode("see1▁ ▁ #", false, false), [7, 13, 15, 10, 9]);
    let ids = Vec::from_iter(4..text.len() as u32);
    assert_eq!(pieces(&text, &ids), vocabulary.map(|piece| piece.replace('▁', " ")));
}

#[test]
fn word_pieces_are_cased_if_the_header_says_so_or_else_if_they_have_both_cases() {
    let uncased = || word_pieces(&["a", "e", "é"]);
    let cased = || word_pieces(&["a", "e", "é", "A"]);
    let encode = |header: Header| header.load(None).unwrap().encode("A é", false, false);
    assert_eq!(encode(uncased()), [4, 5]);
    assert_eq!(encode(cased()), [7, 6]);
    assert_eq!(encode(cased().with("ggml.normalizer.lowercase", Value::Bool(true))), [4, 5]);
    assert_eq!(encode(uncased().with("ggml.normalizer.lowercase", Value::Bool(false))), [1, 6]);
    assert_eq!(encode(uncased().with("ggml.normalizer.strip_accents", Value::Bool(false))), [4, 6]);
}
