//! Every token's spelling, bytes and kind.
//!
//! A token's *spelling* is its string in the vocabulary, such as `Ġthe`, `▁the` or `<0x0A>`. Its *bytes* are the text
//! that it decodes to.

use hashbrown::HashTable;

/// SentencePiece's stand-in for a space.
pub const SPACE_MARK: char = '▁';

/// A token's type, as in `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Ordinary text, which the tokenizer's model produces.
    Normal,
    /// Byte fallback: one byte of a character that has no token, spelled like `<0x0A>`.
    Byte,
    /// An added token, which GGUF calls user-defined. It is matched whole wherever its spelling occurs.
    Added,
    /// Markup such as `<|im_end|>`, which transformers calls a special token. It is matched only on request.
    Control,
    /// Padding, which stands for nothing.
    Unused,
}

impl Kind {
    /// Its value in `tokenizer.ggml.token_type`.
    pub const fn number(self) -> i64 {
        match self {
            Kind::Normal => 1,
            Kind::Control => 3,
            Kind::Added => 4,
            Kind::Unused => 5,
            Kind::Byte => 6,
        }
    }

    /// The inverse of [`Kind::number`]. GGUF's type 2, the unknown token, counts as a control token.
    pub fn numbered(number: i64) -> Kind {
        let mut kinds = [Kind::Control, Kind::Added, Kind::Unused, Kind::Byte].into_iter();
        kinds.find(|kind| kind.number() == number).unwrap_or(if number == 2 { Kind::Control } else { Kind::Normal })
    }
}

/// How spellings stand for bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Alphabet {
    /// One printable character for each byte, as in GPT-2.
    Bytes,
    /// Characters are themselves, except for [`SPACE_MARK`].
    Characters,
}

/// The characters that an added or control token strips from the text beside it: `lstrip` and `rstrip`.
#[derive(Clone, Copy)]
pub struct Strips {
    pub before: fn(char) -> bool,
    pub after: fn(char) -> bool,
}

impl Strips {
    pub const NONE: Self = Self { before: |_| false, after: |_| false };
}

/// A token as a file describes it.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub spelling: &'a str,
    pub kind: Kind,
    pub strips: Strips,
}

impl<'a> Entry<'a> {
    pub fn new(spelling: &'a str, kind: Kind) -> Self {
        Self { spelling, kind, strips: Strips::NONE }
    }
}

/// Many short byte strings in one allocation.
struct Packed {
    bytes: Vec<u8>,
    /// String `i` is `bytes[bounds[i]..bounds[i + 1]]`.
    bounds: Vec<usize>,
}

impl Packed {
    fn new(entries: &[Entry], write: impl Fn(&Entry, &mut Vec<u8>)) -> Self {
        let mut bytes = Vec::new();
        let mut bounds = Vec::with_capacity(entries.len() + 1);
        bounds.push(0);
        for entry in entries {
            write(entry, &mut bytes);
            bounds.push(bytes.len());
        }
        Self { bytes, bounds }
    }

    fn get(&self, id: u32) -> &[u8] {
        let id = id as usize;
        self.bounds.get(id + 1).map_or(&[], |&end| &self.bytes[self.bounds[id]..end])
    }
}

pub struct Vocabulary {
    spellings: Packed,
    bytes: Packed,
    kinds: Vec<Kind>,
    /// The tokens that merging may make, by spelling. No control token is among them, so no text can turn into one.
    index: HashTable<u32>,
    hasher: ahash::RandomState,
}

impl Vocabulary {
    pub fn new(entries: &[Entry], alphabet: Alphabet) -> Self {
        let spellings = Packed::new(entries, |entry, out| out.extend_from_slice(entry.spelling.as_bytes()));
        let hasher = ahash::RandomState::new();
        let mut index = HashTable::with_capacity(entries.len());
        let hash = |&id: &u32| hasher.hash_one(spellings.get(id));
        for (id, entry) in (0..).zip(entries) {
            if matches!(entry.kind, Kind::Normal | Kind::Added) {
                // Of two tokens with the same spelling, the later one replaces the earlier.
                let has_same_spelling = |&other: &u32| spellings.get(other) == spellings.get(id);
                index.entry(hash(&id), has_same_spelling, hash).insert(id);
            }
        }
        let bytes = Packed::new(entries, |entry, out| decode(entry, alphabet, out));
        let kinds = entries.iter().map(|entry| entry.kind).collect();
        Self { spellings, bytes, kinds, index, hasher }
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    pub fn kind(&self, id: u32) -> Kind {
        self.kinds.get(id as usize).copied().unwrap_or(Kind::Unused)
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        self.bytes.get(id)
    }

    /// The token of ordinary text that has this spelling.
    pub fn find(&self, spelling: &[u8]) -> Option<u32> {
        self.index.find(self.hasher.hash_one(spelling), |&id| self.spellings.get(id) == spelling).copied()
    }
}

/// Appends the bytes that a token decodes to.
fn decode(entry: &Entry, alphabet: Alphabet, out: &mut Vec<u8>) {
    let push = |out: &mut Vec<u8>, c: char| out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
    match (entry.kind, alphabet) {
        (Kind::Unused, _) => {}
        (Kind::Byte, _) => out.extend(spelled_byte(entry.spelling)),
        (Kind::Control, _) | (Kind::Added, Alphabet::Bytes) => out.extend_from_slice(entry.spelling.as_bytes()),
        (Kind::Normal, Alphabet::Bytes) => {
            for c in entry.spelling.chars() {
                match byte_of(c) {
                    Some(byte) => out.push(byte),
                    None => push(out, c),
                }
            }
        }
        (_, Alphabet::Characters) => {
            for c in entry.spelling.chars() {
                push(out, if c == SPACE_MARK { ' ' } else { c });
            }
        }
    }
}

/// The byte that a spelling like `<0x0A>` names.
pub fn spelled_byte(spelling: &str) -> Option<u8> {
    let digits = spelling.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// GPT-2's `bytes_to_unicode`: a printable byte is its own character, and the others count up from U+0100.
pub fn char_of(byte: u8) -> char {
    let code = u32::from(byte);
    let code = match byte {
        0..=0x20 => 0x100 + code,
        0x7f..=0xa0 => 0x121 + code - 0x7f,
        0xad => 0x143,
        _ => code,
    };
    char::from_u32(code).unwrap_or_default()
}

/// The inverse of [`char_of`].
fn byte_of(c: char) -> Option<u8> {
    match u32::from(c) {
        code @ 0..=0xff => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
