//! The bytes of a GGUF file, a few rows at a time. `source/gguf.rs` gives the layout.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use rayon::ThreadPool;
use rayon::prelude::*;
use tallow_kernels::formats::Format;

use crate::Network;
use crate::error::{Error, Result};
use crate::graph::Weight;
use crate::pending::{PendingFile, Readers};
use crate::source::Value;

const VERSION: u32 = 3;
const ALIGNMENT: usize = 32;

// GGUF's ids for the types of a setting.
const UINT8: u32 = 0;
const UINT32: u32 = 4;
const INT32: u32 = 5;
const FLOAT32: u32 = 6;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// Values that each thread converts at a time.
const PIECE_VALUES: usize = 1 << 20;

/// A tensor to write: some weights of the graph, one below the other, or a vector that GGUF has in place of settings.
pub(super) enum Item<'a> {
    Weight { name: &'a str, shape: Vec<usize>, network: &'a Network, weights: Vec<Weight> },
    Constant { name: &'a str, values: &'a [f32] },
}

impl Item<'_> {
    fn name(&self) -> &str {
        match self {
            Item::Weight { name, .. } | Item::Constant { name, .. } => name,
        }
    }

    fn shape(&self) -> Vec<usize> {
        match self {
            Item::Weight { shape, .. } => shape.clone(),
            Item::Constant { values, .. } => vec![values.len()],
        }
    }

    fn format(&self) -> Format {
        match self {
            Item::Weight { weights, .. } => weights[0].format,
            Item::Constant { .. } => Format::F32,
        }
    }

    fn write(&self, pool: &ThreadPool, out: &mut Output) -> Result<()> {
        match self {
            Item::Weight { network, weights, .. } => {
                weights.iter().try_for_each(|weight| out.write_weight(network, weight, pool))
            }
            Item::Constant { values, .. } => {
                out.write(&Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())))
            }
        }
    }
}

/// The bytes of a header so far. All numbers are little-endian.
struct Header(Vec<u8>);

impl Header {
    fn u32(&mut self, number: u32) {
        self.0.extend(number.to_le_bytes());
    }

    fn u64(&mut self, number: usize) {
        self.0.extend((number as u64).to_le_bytes());
    }

    fn string(&mut self, text: &str) {
        self.u64(text.len());
        self.0.extend(text.as_bytes());
    }

    fn begin_array(&mut self, item_type: u32, len: usize) {
        self.u32(ARRAY);
        self.u32(item_type);
        self.u64(len);
    }

    /// Writes a value's type and then the value, in the widths that llama.cpp expects.
    fn value(&mut self, value: &Value) {
        match value {
            Value::Integer(number) => {
                self.u32(UINT32);
                self.u32(*number as u32);
            }
            Value::Float(number) => {
                self.u32(FLOAT32);
                self.u32((*number as f32).to_bits());
            }
            Value::Bool(flag) => {
                self.u32(BOOL);
                self.0.push(u8::from(*flag));
            }
            Value::Text(text) => {
                self.u32(STRING);
                self.string(text);
            }
            Value::Bools(flags) => {
                self.begin_array(BOOL, flags.len());
                self.0.extend(flags.iter().map(|&flag| u8::from(flag)));
            }
            Value::Bytes(bytes) => {
                self.begin_array(UINT8, bytes.len());
                self.0.extend(bytes);
            }
            Value::Integers(numbers) => {
                self.begin_array(INT32, numbers.len());
                for &number in numbers {
                    self.0.extend((number as i32).to_le_bytes());
                }
            }
            Value::Floats(numbers) => {
                self.begin_array(FLOAT32, numbers.len());
                for number in numbers {
                    self.u32(number.to_bits());
                }
            }
            Value::Texts(texts) => {
                self.begin_array(STRING, texts.len());
                for text in texts {
                    self.string(text);
                }
            }
            Value::Null | Value::Other => unreachable!("no such setting is noted"),
        }
    }
}

/// The file being written, which reports its progress before each write.
struct Output<'a> {
    file: BufWriter<&'a File>,
    path: &'a Path,
    written: usize,
    total: usize,
    progress: &'a dyn Fn(&Path, u64, u64),
}

impl Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len();
        (self.progress)(self.path, self.written as u64, self.total as u64);
        self.file.write_all(bytes).map_err(|cause| write_error(self.path, cause))
    }

    fn write_weight(&mut self, network: &Network, weight: &Weight, pool: &ThreadPool) -> Result<()> {
        let piece_rows = PIECE_VALUES.div_ceil(weight.cols);
        let convert = |&first: &usize| {
            let mut bytes = Vec::new();
            network.read_rows(weight, first..weight.rows.min(first + piece_rows), &mut bytes).map(|()| bytes)
        };
        let first_rows = Vec::from_iter((0..weight.rows).step_by(piece_rows));
        // One piece for each thread at a time bounds the memory.
        for round in first_rows.chunks(pool.current_num_threads()) {
            let pieces: Vec<Vec<u8>> = pool.install(|| round.par_iter().map(convert).collect::<Result<_>>())?;
            for bytes in &pieces {
                self.write(bytes)?;
            }
        }
        Ok(())
    }

    fn align(&mut self) -> Result<()> {
        let padding = self.written.next_multiple_of(ALIGNMENT) - self.written;
        self.write(&[0; ALIGNMENT][..padding])
    }

    fn finish(self) -> Result<()> {
        self.file.into_inner().map_err(|error| write_error(self.path, error.into_error()))?;
        Ok(())
    }
}

fn write_error(path: &Path, cause: io::Error) -> Error {
    Error::Io { path: path.to_owned(), cause }
}

/// Writes a file that becomes `path` once it is committed.
pub(super) fn write(
    path: &Path,
    settings: &[(String, Value)],
    items: &[Item],
    pool: &ThreadPool,
    progress: &dyn Fn(&Path, u64, u64),
) -> Result<PendingFile> {
    let mut header = Header(b"GGUF".to_vec());
    header.u32(VERSION);
    header.u64(items.len());
    header.u64(settings.len());
    for (key, value) in settings {
        header.string(key);
        header.value(value);
    }
    let mut data_bytes = 0;
    for item in items {
        let shape = item.shape();
        header.string(item.name());
        header.u32(shape.len() as u32);
        // GGUF lists the fastest axis first.
        for &axis in shape.iter().rev() {
            header.u64(axis);
        }
        header.u32(item.format().gguf_id());
        header.u64(data_bytes);
        data_bytes += item.format().bytes(shape.iter().product()).next_multiple_of(ALIGNMENT);
    }
    let mut header = header.0;
    header.resize(header.len().next_multiple_of(ALIGNMENT), 0);

    let pending = PendingFile::create(path, Readers::Usual).map_err(|cause| write_error(path, cause))?;
    let file = BufWriter::new(pending.file());
    let mut out = Output { file, path, written: 0, total: header.len() + data_bytes, progress };
    out.write(&header)?;
    for item in items {
        item.write(pool, &mut out)?;
        out.align()?;
    }
    out.finish()?;
    Ok(pending)
}
