//! Pictures: from a file's bytes to the tiles that an encoder takes.

mod decode;
mod processor;
pub(crate) mod settings;
#[cfg(test)]
mod tests;

pub use decode::Image;
pub use processor::{Processor, TILE_TOKEN, Tile};
