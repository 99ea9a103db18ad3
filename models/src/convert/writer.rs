//! The bytes of a GGUF file, a few rows at a time. `source/gguf.rs` gives the layout.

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

const ALIGNMENT: usize = 32;

/// Values that each thread converts at a time.
const PIECE: usize = 1 << 20;

pub(super) enum Item<'a> {
    Weight { name: &'a str, shape: &'a [usize], network: &'a Network, weight: Weight },
    Constant { name: &'a str, values: &'a [f32] },
}

impl Item<'_> {
    fn describe(&self) -> (&str, Vec<usize>, Format) {
        match self {
            Item::Weight { name, shape, weight, .. } => (name, shape.to_vec(), weight.format),
            Item::Constant { name, values } => (name, vec![values.len()], Format::F32),
        }
    }

    fn write(&self, pool: &ThreadPool, out: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (network, weight) = match self {
            Item::Weight { network, weight, .. } => (network, weight),
            Item::Constant { values, .. } => {
                return out(&Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())));
            }
        };
        let piece_rows = PIECE.div_ceil(weight.cols);
        let convert = |&first: &usize| {
            let mut bytes = Vec::new();
            network.read_rows(weight, first..weight.rows.min(first + piece_rows), &mut bytes).map(|()| bytes)
        };
        let first_rows = Vec::from_iter((0..weight.rows).step_by(piece_rows));
        // One piece for each thread at a time bounds the memory.
        for round in first_rows.chunks(pool.current_num_threads()) {
            let pieces: Vec<Vec<u8>> = pool.install(|| round.par_iter().map(convert).collect::<Result<_>>())?;
            pieces.iter().try_for_each(|bytes| out(bytes))?;
        }
        Ok(())
    }
}

fn text(head: &mut Vec<u8>, text: &str) {
    head.extend((text.len() as u64).to_le_bytes().iter().chain(text.as_bytes()));
}

/// Its type and then itself, in the types that llama.cpp expects.
fn value(head: &mut Vec<u8>, value: &Value) {
    let list =
        |kind: u32, len: usize| [&9u32.to_le_bytes()[..], &kind.to_le_bytes(), &(len as u64).to_le_bytes()].concat();
    match value {
        Value::Integer(number) => head.extend([4, *number as u32].map(u32::to_le_bytes).as_flattened()),
        Value::Float(number) => head.extend([6, (*number as f32).to_bits()].map(u32::to_le_bytes).as_flattened()),
        Value::Bool(flag) => head.extend([7, 0, 0, 0, u8::from(*flag)]),
        Value::Text(words) => {
            head.extend(8u32.to_le_bytes());
            text(head, words);
        }
        Value::Bools(all) => head.extend(list(7, all.len()).into_iter().chain(all.iter().map(|&one| u8::from(one)))),
        Value::Integers(all) => {
            head.extend(list(5, all.len()).into_iter().chain(all.iter().flat_map(|&one| (one as i32).to_le_bytes())))
        }
        Value::Floats(all) => {
            head.extend(list(6, all.len()).into_iter().chain(all.iter().flat_map(|one| one.to_le_bytes())))
        }
        Value::Texts(all) => {
            head.extend(list(8, all.len()));
            all.iter().for_each(|words| text(head, words));
        }
        Value::Null | Value::Other => unreachable!("no such setting is noted"),
    }
}

/// Writes a file that becomes `path` once it is committed.
pub(super) fn write(
    path: &Path,
    settings: &[(String, Value)],
    items: &[Item],
    pool: &ThreadPool,
    progress: &dyn Fn(&Path, u64, u64),
) -> Result<PendingFile> {
    let mut head = b"GGUF\x03\0\0\0".to_vec();
    head.extend([items.len(), settings.len()].map(|count| (count as u64).to_le_bytes()).as_flattened());
    for (key, setting) in settings {
        text(&mut head, key);
        value(&mut head, setting);
    }
    let mut data = 0;
    for (name, shape, format) in items.iter().map(Item::describe) {
        text(&mut head, name);
        head.extend((shape.len() as u32).to_le_bytes());
        head.extend(shape.iter().rev().flat_map(|&axis| (axis as u64).to_le_bytes()));
        head.extend(format.gguf_id().to_le_bytes().into_iter().chain((data as u64).to_le_bytes()));
        data += format.bytes(shape.iter().product()).next_multiple_of(ALIGNMENT);
    }
    head.resize(head.len().next_multiple_of(ALIGNMENT), 0);

    let failed = |cause: io::Error| Error::Io { path: path.to_owned(), cause };
    let draft = PendingFile::create(path, Readers::Usual).map_err(failed)?;
    let mut file = BufWriter::new(draft.file());
    let mut done = 0;
    let mut put = |bytes: &[u8]| {
        done += bytes.len();
        progress(path, done as u64, (head.len() + data) as u64);
        file.write_all(bytes).map(|()| done).map_err(failed)
    };
    let mut end = put(&head)?;
    for item in items {
        item.write(pool, &mut |bytes| put(bytes).map(|done| end = done))?;
        end = put(&[0; ALIGNMENT][..end.next_multiple_of(ALIGNMENT) - end])?;
    }
    file.into_inner().map_err(|error| failed(error.into_error()))?;
    Ok(draft)
}
