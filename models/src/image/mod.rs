//! Pictures: from a file's bytes to the tiles that an encoder takes.

mod decode;
mod processor;
#[cfg(test)]
mod tests;

pub use decode::Image;
pub(crate) use processor::{Filter, Layout};
pub use processor::{Processor, TILE_TOKEN, Tile};
