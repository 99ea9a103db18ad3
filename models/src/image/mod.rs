//! Pictures: from a file's bytes to the tiles that an encoder takes.

mod decode;
mod patches;
mod processor;
pub(crate) mod settings;
mod sizes;
#[cfg(test)]
mod tests;

pub use decode::Image;
pub use patches::Patches;
pub use processor::{Bidirectional, Processor, TILE_TOKEN, Tile};
pub(crate) use processor::{Layout, Markup};
