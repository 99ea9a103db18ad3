//! A processor's settings, from a projector's GGUF header or a folder's own files.

use std::path::Path;

use super::processor::{Filter, Layout, Processor};
use crate::blocks::{Builder, Config, Name};
use crate::error::Result;
use crate::source::{Metadata, Value};

const LONGEST_EDGE: Name = Name("vision.preproc_image_size", "size.longest_edge");
const MEAN: Name = Name("vision.image_mean", "image_mean");
const DEVIATION: Name = Name("vision.image_std", "image_std");

/// The most pixels on a side of a tile, and of a grid of tiles.
pub(crate) const LONGEST_SIDE: usize = 4096;

/// With `pools` it is Gemma 3's, and else Idefics3's. `factor` patches on a side make a token.
pub(crate) fn read(config: Config, path: &Path, pools: bool, [tile, patch, factor]: [usize; 3]) -> Result<Processor> {
    let own;
    let settings = match config.is_gguf {
        true => config,
        false => {
            // transformers 5 keeps them inside the processor's settings.
            own = match path.join("preprocessor_config.json") {
                file if file.exists() => Metadata::read_json(&file)?,
                _ => Metadata::read_json(&path.join("processor_config.json"))?.section("image_processor"),
            };
            Config { metadata: &own, ..config }
        }
    };
    let is = |key, value| Ok::<_, crate::Error>(settings.get(Name("", key))? == Some(value));
    if is("do_pan_and_scan", true)? || is("do_resize", false)? || is("do_normalize", false)? {
        return Err(
            settings.unsupported("pan and scan, or images that are not resized or normalized", "Turn that off.")
        );
    }
    let triple = |name| match settings.get::<&[f32]>(name)? {
        None => Ok([0.5; 3]),
        Some(values) => values.try_into().map_err(|_| settings.corrupt("its image mean or deviation is not 3 numbers")),
    };
    let longest_edge = match is("do_image_splitting", false)? {
        true => tile,
        false => settings.size(LONGEST_EDGE, Some(4 * tile))?,
    };
    let filter = match settings.get::<usize>(Name("", "resample"))?.unwrap_or(if pools { 2 } else { 1 }) {
        1 => Filter::Lanczos3,
        2 => Filter::Bilinear,
        3 => Filter::CatmullRom,
        other => return Err(settings.unsupported(format_args!("resampling method {other}"), "Use 1, 2 or 3.")),
    };
    Ok(Processor {
        layout: if pools {
            Layout::Gemma3
        } else {
            Layout::Idefics3 { longest_edge: longest_edge.min(LONGEST_SIDE) as u32 }
        },
        tile: tile as u32,
        patch: patch as u32,
        filter,
        mean: triple(MEAN)?,
        deviation: triple(DEVIATION)?,
        patches: (tile / patch).pow(2),
        tile_tokens: (tile / patch / factor).pow(2),
        most_tokens: usize::MAX,
    })
}

/// Keeps them for a conversion.
pub(crate) fn note(processor: &Processor, b: &mut Builder) {
    if let Layout::Idefics3 { longest_edge } = processor.layout {
        b.note(LONGEST_EDGE, longest_edge as usize);
    }
    b.note(MEAN, Value::Floats(processor.mean.into()));
    b.note(DEVIATION, Value::Floats(processor.deviation.into()));
}
