//! JSON responses that may be large. They are serialized with no tree in between, and charged to their request.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::{Serialize, Serializer};

use super::failure::Failure;
use super::memory::{Account, Hold};

/// A body is charged, sent and freed in chunks of about this size.
const CHUNK: usize = 32 << 10;

/// An array whose items are made as they are written, and so are never all in memory.
pub struct Each<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Each<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

struct Chunks {
    full: Vec<Bytes>,
    last: Vec<u8>,
    /// The charge for the chunks in `full`.
    hold: Hold,
    refusal: Option<tallow::Error>,
}

impl Chunks {
    fn end_chunk(&mut self) -> tallow::Result<()> {
        self.hold.grow(self.last.len())?;
        self.full.push(Bytes::copy_from_slice(&self.last));
        self.last.clear();
        Ok(())
    }
}

impl io::Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.last.len() == CHUNK
            && let Err(refusal) = self.end_chunk()
        {
            self.refusal = Some(refusal);
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let taken = bytes.len().min(CHUNK - self.last.len());
        self.last.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The response whose body is `value`. Each part of it counts against `account` until the connection has taken it.
pub fn respond(account: &Arc<Account>, value: &impl Serialize) -> Result<Response, Failure> {
    account.begin_answer();
    let mut chunks = Chunks { full: Vec::new(), last: Vec::new(), hold: account.hold(), refusal: None };
    if serde_json::to_writer(&mut chunks, value).is_err() {
        return Err(chunks.refusal.expect("wire types have string keys, so only the writer can fail").into());
    }
    let content_type = [(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))];
    if chunks.full.is_empty() {
        return Ok((content_type, chunks.last).into_response());
    }
    chunks.end_chunk()?;
    let Chunks { full, mut hold, .. } = chunks;
    let length: usize = full.iter().map(Bytes::len).sum();
    let sent = full.into_iter().map(move |chunk| {
        hold.shrink(chunk.len());
        Ok::<_, Infallible>(chunk)
    });
    let content_length = [(header::CONTENT_LENGTH, HeaderValue::from(length))];
    Ok((content_type, content_length, Body::from_stream(stream::iter(sent))).into_response())
}
