//! The GGUF header, versions 2 and 3, little-endian:
//!
//! ```text
//! "GGUF" | version u32 | tensors u64 | settings u64
//! settings × (key, type u32, value) | tensors × (name, axes u32, axes × u64, type u32, offset u64)
//! padding to general.alignment | tensor data
//! ```
//!
//! No count is trusted: each is held against a limit and the file's length before anything is allocated.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use tallow_kernels::formats::Format;

use super::file::{OpenFile, recognize};
use super::metadata::{Metadata, Value};
use super::names::Shard;
use super::quirks::TensorFacts;
use super::{Piece, Tensor, Tensors};
use crate::error::{Error, Result, grouped, quoted};

// Each limit is over ten times what any published model needs.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_ENTRIES: u64 = 1 << 17;
const MAX_LIST_LEN: u64 = 1 << 23;
const MAX_NAME_BYTES: u64 = 1 << 16;
const MAX_NESTING: usize = 8;
const MAX_AXES: u32 = 4;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// The tensor types that GGUF defines and Tallow cannot run.
#[rustfmt::skip]
const OTHER_TYPES: [(u32, &str); 10] = [
    (9, "Q8_1"), (15, "Q8_K"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"), (34, "TQ1_0"),
    (35, "TQ2_0"), (40, "NVFP4"),
];

/// A tensor as the header lists it. It is checked only when weights are wanted: a tokenizer needs none.
#[derive(Debug)]
struct Entry {
    name: String,
    shape: Vec<usize>,
    type_id: u32,
    offset: u64,
}

/// A file's place among its model's shards.
#[derive(PartialEq, Eq)]
struct Split {
    /// It counts from 0.
    index: usize,
    count: usize,
}

/// The header of one file.
#[derive(Debug)]
pub(super) struct Header {
    pub metadata: Metadata,
    file: Arc<OpenFile>,
    entries: Vec<Entry>,
    /// The offset at which the header ends, before its padding.
    end: u64,
}

impl Header {
    pub fn read(path: &Path) -> Result<Header> {
        let file = OpenFile::open(path)?;
        let mut reader = Reader::new(&file)?;
        let mut values = HashMap::new();
        let tensors = Header::read_settings(&mut reader, &mut values)?;
        let entries = (0..tensors).map(|_| reader.entry()).collect::<Result<_>>()?;
        let end = reader.position;
        Ok(Header { metadata: Metadata::new(path, values), file: Arc::new(file), entries, end })
    }

    /// The settings that are whole in the first bytes of a file, which are all that `start` holds. Errors will name `path`.
    #[cfg(feature = "hub")]
    pub fn leading_settings(start: &Path, path: &Path) -> Result<Metadata> {
        let mut values = HashMap::new();
        Header::read_settings(&mut Reader::new(&OpenFile::open(start)?)?, &mut values).ok();
        let mut settings = Metadata::new(path, values);
        super::quirks::repair_settings(&mut settings, TensorFacts::default());
        Ok(settings)
    }

    /// Reads up to the list of tensors, and returns their number.
    fn read_settings(reader: &mut Reader, values: &mut HashMap<String, Value>) -> Result<usize> {
        let path = &reader.file.path;
        check_magic(reader.file)?;
        let _magic = reader.array::<4>()?;
        match reader.u32()? {
            2 | 3 => {}
            other if matches!(other.swap_bytes(), 1..=3) => {
                return Err(Error::unsupported(path, "big-endian GGUF", "Use the model's little-endian file."));
            }
            other => return Err(Error::unsupported(path, format_args!("GGUF version {other}"), "Use version 2 or 3.")),
        }
        let tensors = reader.count("tensors", MAX_ENTRIES)?;
        for _ in 0..reader.count("settings", MAX_ENTRIES)? {
            let key = reader.string(MAX_NAME_BYTES)?;
            let kind = reader.u32()?;
            if values.contains_key(&key) {
                return Err(Error::corrupt(path, format_args!("setting {} appears twice", quoted(&key))));
            }
            values.insert(key, reader.value(kind, 0)?);
        }
        Ok(tensors)
    }

    /// Fails if this is a shard other than the first, which alone has the model's settings.
    pub fn check_first(&self) -> Result<()> {
        if self.split()?.index == 0 {
            return Ok(());
        }
        let name = self.file_name();
        let first = Shard::parse(&name).map_or("the first".into(), |shard| shard.sibling(1));
        Err(Error::NotFound(format!("{} is not its model's first shard. Give {first}.", self.file.path.display())))
    }

    pub fn tensor_facts(&self) -> TensorFacts {
        let entry = |name: &str| self.entries.iter().find(|entry| entry.name == name);
        TensorFacts {
            embedding_rows: entry("token_embd.weight").and_then(|table| table.shape.first().copied()),
            has_dense_modules: entry("dense.0.weight").is_some(),
        }
    }

    /// The tensors of this file and of the shards that follow it.
    pub fn tensors(&self) -> Result<Tensors> {
        let path = &self.file.path;
        let name = self.file_name();
        let count = self.split()?.count;
        let mut tensors = Tensors::default();
        tensors.add_file(self.own_tensors()?)?;
        for index in 1..count {
            let shard = Shard::parse(&name).filter(|shard| shard.count == count).ok_or_else(|| {
                Error::NotFound(format!(
                    "{} is the first of {count} shards, but its name does not lead to the others. \
                     Name them NAME-00001-of-{count:05}.gguf and so on.",
                    path.display()
                ))
            })?;
            let next = path.with_file_name(shard.sibling(index + 1));
            super::check_shard_exists(&next)?;
            let header = Header::read(&next)?;
            if header.split()? != (Split { index, count }) {
                return Err(Error::corrupt(&next, format_args!("it is not shard {} of {count}", index + 1)));
            }
            tensors.add_file(header.own_tensors()?)?;
        }
        Ok(tensors)
    }

    fn file_name(&self) -> String {
        self.file.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn split(&self) -> Result<Split> {
        let index = self.metadata.get("split.no")?.unwrap_or(0);
        let count = self.metadata.get("split.count")?.unwrap_or(1);
        Ok(Split { index, count })
    }

    fn own_tensors(&self) -> Result<Vec<(String, Tensor)>> {
        let path = &self.file.path;
        let alignment = u64::from(self.metadata.get::<u32>("general.alignment")?.unwrap_or(32));
        if !alignment.is_power_of_two() {
            return Err(Error::corrupt(path, format_args!("general.alignment is {alignment}, not a power of two")));
        }
        let mut tensors = Vec::new();
        for entry in &self.entries {
            let name = quoted(&entry.name);
            let format = Format::from_gguf_id(entry.type_id).ok_or_else(|| {
                let known = OTHER_TYPES.iter().find(|(id, _)| *id == entry.type_id);
                let kind = known.map_or(entry.type_id.to_string(), |(_, kind)| kind.to_string());
                let way_out = "Use another quantization of the model, such as Q4_K_M or Q8_0.";
                Error::unsupported(path, format_args!("tensor type {kind} (in {name})"), way_out)
            })?;
            if !entry.offset.is_multiple_of(alignment) {
                return Err(Error::corrupt(path, format_args!("tensor {name} is not aligned to {alignment} bytes")));
            }
            let offset = self.end.next_multiple_of(alignment).saturating_add(entry.offset);
            let pieces = vec![Piece::plain(self.file.clone(), offset)];
            tensors.push((entry.name.clone(), Tensor { pieces, shape: entry.shape.clone(), format }));
        }
        Ok(tensors)
    }
}

fn check_magic(file: &OpenFile) -> Result<()> {
    let start = file.start()?;
    if start.starts_with(b"GGUF") {
        return Ok(());
    }
    let way_out = match file.path.extension().and_then(|extension| extension.to_str()) {
        Some("safetensors" | "json") => "For a transformers model, give the folder that holds config.json.",
        _ => "Give a GGUF file, a transformers folder or a hub name.",
    };
    let not_gguf = || Error::Corrupt(format!("{} is not a GGUF file. {way_out}", file.path.display()));
    Err(recognize(&file.path, &start, "a GGUF file").unwrap_or_else(not_gguf))
}

struct Reader<'a> {
    file: &'a OpenFile,
    buffer: BufReader<&'a File>,
    position: u64,
}

impl Reader<'_> {
    fn new(file: &OpenFile) -> Result<Reader<'_>> {
        let mut buffer = BufReader::with_capacity(1 << 16, &file.file);
        buffer.rewind().map_err(|cause| Error::io(&file.path, cause))?;
        Ok(Reader { file, buffer, position: 0 })
    }

    fn corrupt(&self, cause: impl std::fmt::Display) -> Error {
        Error::corrupt(&self.file.path, format_args!("{cause}, at byte {}", grouped(self.position)))
    }

    fn check_room(&self, bytes: u64) -> Result<()> {
        if self.position + bytes > MAX_HEADER_BYTES {
            return Err(self.corrupt("its header has no end"));
        }
        if self.position + bytes > self.file.len() {
            let len = grouped(self.file.len());
            return Err(Error::cut_short(&self.file.path, format_args!("its header needs more than its {len} bytes")));
        }
        Ok(())
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<()> {
        self.check_room(out.len() as u64)?;
        self.position += out.len() as u64;
        self.buffer.read_exact(out).map_err(|cause| Error::io(&self.file.path, cause))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// The number of things that follow, each of which takes a byte at least.
    fn count(&mut self, things: &str, limit: u64) -> Result<usize> {
        let count = self.u64()?;
        if count > limit {
            return Err(self.corrupt(format_args!("it claims {} {things}", grouped(count))));
        }
        self.check_room(count)?;
        Ok(count as usize)
    }

    fn string(&mut self, limit: u64) -> Result<String> {
        let mut bytes = vec![0; self.count("bytes in a string", limit)?];
        self.fill(&mut bytes)?;
        // Some published vocabularies hold a few tokens that are not UTF-8.
        Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    fn value(&mut self, kind: u32, depth: usize) -> Result<Value> {
        Ok(match kind {
            0 => Value::Integer(u8::from_le_bytes(self.array()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.array()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.array()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.array()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.array()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.array()?).into()),
            7 => Value::Bool(self.array()? != [0]),
            STRING => Value::Text(self.string(MAX_HEADER_BYTES)?),
            ARRAY if depth < MAX_NESTING => self.list(depth + 1)?,
            ARRAY => return Err(self.corrupt("its lists nest without end")),
            10 => Value::Integer(self.u64()?.into()),
            11 => Value::Integer(i64::from_le_bytes(self.array()?).into()),
            12 => Value::Float(f64::from_le_bytes(self.array()?)),
            _ => return Err(self.corrupt(format_args!("a setting has the unknown type {kind}"))),
        })
    }

    fn list(&mut self, depth: usize) -> Result<Value> {
        let kind = self.u32()?;
        let mut list = match kind {
            STRING => Value::Texts(Vec::new()),
            ARRAY => Value::Other,
            6 | 12 => Value::Floats(Vec::new()),
            _ => Value::Integers(Vec::new()),
        };
        for _ in 0..self.count("items in a list", MAX_LIST_LEN)? {
            match (&mut list, self.value(kind, depth)?) {
                (Value::Texts(list), Value::Text(text)) => list.push(text),
                (Value::Floats(list), Value::Float(number)) => list.push(number as f32),
                (Value::Integers(list), Value::Integer(number)) => list.push(number as i64),
                (Value::Integers(list), Value::Bool(flag)) => list.push(flag.into()),
                _ => {}
            }
        }
        Ok(list)
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.string(MAX_NAME_BYTES)?;
        let axes = self.u32()?;
        if axes > MAX_AXES {
            return Err(self.corrupt(format_args!("tensor {} claims {axes} axes", quoted(&name))));
        }
        // GGUF lists the fastest axis first, and a `Tensor` has it last.
        let mut shape = Vec::new();
        for _ in 0..axes {
            shape.insert(0, self.u64()?.try_into().unwrap_or(usize::MAX));
        }
        Ok(Entry { name, shape, type_id: self.u32()?, offset: self.u64()? })
    }
}
