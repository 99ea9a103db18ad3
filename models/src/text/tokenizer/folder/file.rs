//! The shape of `tokenizer.json`. Its hundreds of thousands of strings are borrowed from the file's text.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;

#[derive(Deserialize)]
pub struct File<M> {
    #[serde(default)]
    pub added_tokens: Vec<AddedToken>,
    #[serde(default)]
    pub normalizer: Value,
    #[serde(default)]
    pub pre_tokenizer: Value,
    #[serde(default)]
    pub post_processor: Value,
    pub model: M,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AddedToken {
    pub id: u32,
    pub content: String,
    pub special: bool,
    pub lstrip: bool,
    pub rstrip: bool,
}

#[derive(Deserialize)]
pub struct BpeModel<'a> {
    #[serde(borrow, deserialize_with = "pairs")]
    pub vocab: Vec<(Spelling<'a>, u32)>,
    #[serde(borrow)]
    pub merges: Vec<Merge<'a>>,
    pub unk_token: Option<String>,
    pub continuing_subword_prefix: Option<String>,
    pub end_of_word_suffix: Option<String>,
    pub fuse_unk: Option<bool>,
    pub byte_fallback: Option<bool>,
    pub ignore_merges: Option<bool>,
}

#[derive(Deserialize)]
pub struct Spelling<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// Older files write `"a b"`, and newer ones `["a", "b"]`.
pub enum Merge<'a> {
    Joined(Cow<'a, str>),
    Pair(Spelling<'a>, Spelling<'a>),
}

impl Merge<'_> {
    pub fn halves(&self) -> (&str, &str) {
        match self {
            Merge::Joined(both) => both.split_once(' ').unwrap_or_default(),
            Merge::Pair(left, right) => (&left.0, &right.0),
        }
    }
}

// An untagged enum would say the same, but would copy each merge and format an error for it.
impl<'de: 'a, 'a> Deserialize<'de> for Merge<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Merge<'de>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a merge of two tokens")
            }

            fn visit_borrowed_str<E>(self, both: &'de str) -> Result<Self::Value, E> {
                Ok(Merge::Joined(both.into()))
            }

            fn visit_str<E>(self, both: &str) -> Result<Self::Value, E> {
                Ok(Merge::Joined(both.to_owned().into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, halves: A) -> Result<Self::Value, A::Error> {
                let (left, right) = Deserialize::deserialize(de::value::SeqAccessDeserializer::new(halves))?;
                Ok(Merge::Pair(left, right))
            }
        }
        deserializer.deserialize_any(Either)
    }
}

/// Reads the `vocab` object into a list of spellings and ids, with no map in between.
fn pairs<'de: 'a, 'a, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(Spelling<'a>, u32)>, D::Error> {
    struct Members;
    impl<'de> Visitor<'de> for Members {
        type Value = Vec<(Spelling<'de>, u32)>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a map from tokens to ids")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
            let mut pairs = Vec::new();
            while let Some(pair) = members.next_entry()? {
                pairs.push(pair);
            }
            Ok(pairs)
        }
    }
    deserializer.deserialize_map(Members)
}

/// Flattens a normalizer, pre-tokenizer or post-processor into its stages. A `Sequence` has its list under `key`.
pub fn stages<'a>(value: &'a Value, key: &str) -> Vec<&'a Value> {
    match value[key].as_array() {
        Some(list) => list.iter().flat_map(|stage| stages(stage, key)).collect(),
        None if value.is_null() => Vec::new(),
        None => vec![value],
    }
}
