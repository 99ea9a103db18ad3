//! The pre-tokenizers that GGUF files name in `tokenizer.ggml.pre`.
//!
//! A file carries only the name, so the expressions that each model was trained with are listed here. They apply one
//! after another, each to the words that the one before it made. Where llama.cpp reads an expression a little
//! differently from its publisher (for DeepSeek, `~` is no symbol and wide spaces are in no range), these follow
//! llama.cpp, so that a file gives the same ids in both.

const DIGIT: &str = r"\p{N}";
const DIGITS: &str = r"\p{N}+";
const THREE_DIGITS: &str = "[0-9]{3}";
const LINE_BREAK: &str = r"[\r\n]";
const GPT2: &str = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";
const DEEPSEEK_CJK: &str = r"[\u0800-\u9FA5\uAC00-\uD7FF--\s]+";

macro_rules! contraction {
    () => {
        "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
    };
}

/// GPT-4's expression, given its letters, its numbers and its punctuation.
macro_rules! gpt4 {
    ($letters:literal, $number:literal, $punctuation:literal) => {
        concat!(contraction!(), r"|[^\r\n\p{L}\p{N}]?", $letters, "|", $number, "| ?", $punctuation, spaces!())
    };
}

/// GPT-4o's expression, which starts a word at each capital, given what may end a word and its numbers. As in
/// llama.cpp, only ASCII letters have a case, and combining marks are not letters.
macro_rules! gpt4o {
    ($ending:expr, $number:literal) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?(?:[\p{L}--a-z]*[\p{L}--A-Z]+|[\p{L}--a-z]+[\p{L}--A-Z]*)",
            $ending,
            "|",
            $number,
            r"| ?[^\s\p{L}\p{N}]+[\r\n/]*",
            spaces!()
        )
    };
}

macro_rules! spaces {
    () => {
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    };
}

const LLAMA3: &str = gpt4!(r"\p{L}+", r"\p{N}{1,3}", r"[^\s\p{L}\p{N}]+[\r\n]*");
const QWEN2: &str = gpt4!(r"\p{L}+", r"\p{N}", r"[^\s\p{L}\p{N}]+[\r\n]*");
const QWEN35: &str = gpt4!(r"[\p{L}\p{M}]+", r"\p{N}", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*");
const SEED_CODER: &str = gpt4!(r"\p{L}+", r"\p{N}", r"[^\s\p{L}\p{N}]+");
const TEKKEN: &str = gpt4o!("", r"\p{N}");
const GPT4O: &str = gpt4o!(concat!("(?:", contraction!(), ")?"), r"\p{N}{1,3}");
const KIMI: &str = concat!(
    r"\p{Han}+|[^\r\n\p{L}\p{N}]?[\p{L}--\p{Han}]+(?:",
    contraction!(),
    r")?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    spaces!()
);
const DEEPSEEK_V3: &str =
    concat!(r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}--~]?[\p{L}\p{M}]+| ?[\p{P}\p{S}--~]+[\r\n]*", spaces!());
/// The letters that had a case when DeepSeek LLM was trained.
const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[",
    r"A-Za-z\u00B5\u00C0-\u00D6\u00D8-\u00F6\u00F8-\u01BA\u01BC-\u01BF\u01C4-\u0293\u0295-\u02AF\u0370-\u0373",
    r"\u0376\u0377\u037B-\u037D\u037F\u0386\u0388-\u038A\u038C\u038E-\u03A1\u03A3-\u03F5\u03F7-\u0481\u048A-\u052F",
    r"\u0531-\u0556\u10A0-\u10C5\u13A0-\u13F5\u13F8-\u13FD\u1C90-\u1CBA\u1CBD-\u1CBF\u1D00-\u1D2B\u1D6B-\u1D77",
    r"\u1D79-\u1D9A\u1E00-\u1F15\u1F18-\u1F1D\u1F20-\u1F45\u1F48-\u1F4D\u1F50-\u1F57\u1F59\u1F5B\u1F5D",
    r"\u1F5F-\u1F7D\u1F80-\u1FB4\u1FB6-\u1FBC\u1FBE\u1FC2-\u1FC4\u1FC6-\u1FCC\u1FD0-\u1FD3\u1FD6-\u1FDB",
    r"\u1FE0-\u1FEC\u1FF2-\u1FF4\u1FF6-\u1FFC\u2102\u2107\u210A-\u2113\u2115\u2119-\u211D\u2124\u2126\u2128",
    r"\u212A-\u212D\u212F-\u2134\u2139\u213C-\u213F\u2145-\u2149\u214E\u2183\u2184\u2C00-\u2C7B\u2C7E-\u2CE4",
    r"\u2CEB-\u2CEE\u2CF2\u2CF3\uA640-\uA66D\uA680-\uA69B\uA722-\uA76F\uA771-\uA787\uA78B-\uA78E\uAB70-\uABBF",
    r"\uFB00-\uFB06\uFB13-\uFB17\uFF21-\uFF3A\uFF41-\uFF5A\x{10400}-\x{1044F}\x{104B0}-\x{104D3}",
    r"\x{104D8}-\x{104FB}\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}",
    "]+"
);

pub struct PreTokenizer {
    /// The values of `tokenizer.ggml.pre` that select it.
    pub names: &'static [&'static str],
    pub expressions: &'static [&'static str],
    /// Whether Llama 3's two rules apply: `ignore_merges` is on, and BOS is added unless the file says otherwise.
    pub like_llama3: bool,
}

const fn pre(names: &'static [&'static str], expressions: &'static [&'static str]) -> PreTokenizer {
    PreTokenizer { names, expressions, like_llama3: false }
}

pub const TABLE: &[PreTokenizer] = &[
    PreTokenizer {
        like_llama3: true,
        ..pre(&["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2"], &[LLAMA3])
    },
    PreTokenizer { like_llama3: true, ..pre(&["tekken"], &[TEKKEN]) },
    pre(&["dbrx", "smaug-bpe", "glm4", "chatglm-bpe"], &[LLAMA3]),
    pre(&["qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "hunyuan", "grok-2", "solar-open"], &[QWEN2]),
    pre(&["bailingmoe", "bailingmoe2"], &[QWEN2]),
    pre(&["qwen35"], &[QWEN35]),
    pre(&["kimi-k2"], &[KIMI]),
    pre(&["seed-coder"], &[SEED_CODER]),
    pre(&["gpt-4o", "llama4", "minimax-m2"], &[GPT4O]),
    pre(&["gpt-2", "phi-2", "mpt", "olmo", "jais", "gigachat", "mellum", "exaone4", "trillion", "a.x-4.0"], &[GPT2]),
    pre(&["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"], &[DIGIT, GPT2]),
    pre(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2, THREE_DIGITS]),
    pre(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, DIGITS, THREE_DIGITS]),
    pre(&["bloom", "poro-chat", "gpt3-finnish"], &[BLOOM]),
    pre(&["viking"], &[BLOOM, DIGIT]),
    pre(
        &["deepseek-llm"],
        &[LINE_BREAK, DEEPSEEK_LETTERS, r"\s?[!-/:-~！-／：-～‘-‟、。]+", r"\s+$", DEEPSEEK_CJK, DIGITS],
    ),
    pre(&["deepseek-coder"], &[LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT]),
    pre(&["deepseek-v3", "hunyuan-dense"], &[r"\p{N}{1,3}", r"[\u4E00-\u9FA5\u3040-\u30FF]+", DEEPSEEK_V3]),
];

/// The expression of a `ByteLevel` step in `tokenizer.json`.
pub const BYTE_LEVEL: &str = GPT2;
