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

/// How a model turns the encoder's patches into tokens. Each kind has its own image processor too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Projector {
    /// Average pooling.
    Gemma3,
    /// Pixel shuffle.
    Idefics3,
}

impl Projector {
    /// The value of `clip.projector_type`.
    pub fn gguf_name(self) -> &'static str {
        match self {
            Projector::Gemma3 => "gemma3",
            Projector::Idefics3 => "idefics3",
        }
    }
}

pub(crate) struct TileShape {
    /// Pixels on a side of a tile.
    pub tile: usize,
    /// Pixels on a side of a patch.
    pub patch: usize,
    /// Patches on a side of the square that becomes one token.
    pub factor: usize,
}

fn read_from_folder(folder: &Path) -> Result<Metadata> {
    let file = folder.join("preprocessor_config.json");
    if file.exists() {
        return Metadata::read_json(&file);
    }
    // transformers 5 keeps the image processor's settings inside the processor's.
    Ok(Metadata::read_json(&folder.join("processor_config.json"))?.section("image_processor"))
}

/// `path` is the model's folder, or the projector's GGUF file.
pub(crate) fn read(config: Config, path: &Path, projector: Projector, shape: TileShape) -> Result<Processor> {
    let TileShape { tile, patch, factor } = shape;
    let from_folder = if config.is_gguf { None } else { Some(read_from_folder(path)?) };
    let settings = Config { metadata: from_folder.as_ref().unwrap_or(config.metadata), ..config };

    let flag = |key| settings.get::<bool>(Name::transformers_only(key));
    if flag("do_pan_and_scan")? == Some(true)
        || flag("do_resize")? == Some(false)
        || flag("do_normalize")? == Some(false)
    {
        let what = "pan and scan, or images that are not resized or normalized";
        return Err(settings.unsupported(what, "Turn that off."));
    }
    let per_channel = |name| match settings.get::<&[f32]>(name)? {
        None => Ok([0.5; 3]),
        Some(values) => values.try_into().map_err(|_| settings.corrupt("its image mean or deviation is not 3 numbers")),
    };
    let splits_images = flag("do_image_splitting")? != Some(false);
    let longest_edge = if splits_images { settings.size(LONGEST_EDGE, Some(4 * tile))? } else { tile };
    let layout = match projector {
        Projector::Gemma3 => Layout::Gemma3,
        Projector::Idefics3 => Layout::Idefics3 { longest_edge: longest_edge.min(LONGEST_SIDE) as u32 },
    };
    // These numbers are Pillow's for its resampling filters.
    let default_resample = if projector == Projector::Gemma3 { 2 } else { 1 };
    let filter = match settings.get::<usize>(Name::transformers_only("resample"))?.unwrap_or(default_resample) {
        1 => Filter::Lanczos3,
        2 => Filter::Bilinear,
        3 => Filter::CatmullRom,
        other => return Err(settings.unsupported(format_args!("resampling method {other}"), "Use 1, 2 or 3.")),
    };
    Ok(Processor {
        layout,
        tile: tile as u32,
        patch: patch as u32,
        filter,
        mean: per_channel(MEAN)?,
        deviation: per_channel(DEVIATION)?,
        patches: (tile / patch).pow(2),
        tile_tokens: (tile / patch / factor).pow(2),
        most_tokens: usize::MAX,
    })
}

/// Records the processor's settings, so that a conversion can write them to GGUF.
pub(crate) fn record(processor: &Processor, b: &mut Builder) {
    if let Layout::Idefics3 { longest_edge } = processor.layout {
        b.record_setting(LONGEST_EDGE, longest_edge as usize);
    }
    b.record_setting(MEAN, Value::Floats(processor.mean.into()));
    b.record_setting(DEVIATION, Value::Floats(processor.deviation.into()));
}
