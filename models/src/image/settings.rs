//! A processor's settings, from a projector's GGUF header or a folder's own files.

use std::path::Path;

use super::processor::{Bidirectional, Filter, Layout, Processor};
use crate::blocks::{Builder, Config, Name};
use crate::error::Result;
use crate::source::{Metadata, Value};

const LONGEST_EDGE: Name = Name("vision.preproc_image_size", "size.longest_edge");
const MEAN: Name = Name("vision.image_mean", "image_mean");
const DEVIATION: Name = Name("vision.image_std", "image_std");
const MIN_PIXELS: Name = Name("vision.image_min_pixels", "min_pixels");
const MAX_PIXELS: Name = Name("vision.image_max_pixels", "max_pixels");
/// Qwen's usual names for those two, although they count pixels. The first spelling is Ollama's.
const QWEN_MIN_PIXELS: Name = Name("vision.shortest_edge", "size.shortest_edge");
const QWEN_MAX_PIXELS: Name = Name("vision.longest_edge", "size.longest_edge");

/// The most pixels on a side of a square tile, and of a grid of them.
pub(crate) const LONGEST_SIDE: usize = 4096;
/// The most pixels on a side of the square that becomes one token, in a tile of any size.
const LONGEST_TOKEN_SIDE: usize = 128;

/// The published processors' settings, for a file that has none.
const QWEN_MIN_TOKENS: usize = 64;
const GEMMA4_TOKENS: usize = 280;
/// Unless the user asks for more, an image gets no more tokens than this, as in llama.cpp. Qwen's own limit is four
/// times as high, and the encoder's memory is planned for the largest image.
const DEFAULT_MAX_TOKENS: usize = 4096;

/// What a processor takes from its encoder's own settings.
pub(crate) struct EncoderShape {
    pub layout: Layout,
    pub patch: usize,
    pub factor: usize,
    pub bidirectional: Bidirectional,
}

fn read_from_folder(folder: &Path) -> Result<Metadata> {
    let file = folder.join("preprocessor_config.json");
    let own = if file.exists() { Some(Metadata::read_json(&file)?) } else { None };
    // A model that hears too may have its audio's settings under that name.
    if let Some(own) = own.filter(|own| own.value("feature_size").is_none()) {
        return Ok(own);
    }
    // transformers 5 keeps the image processor's settings inside the processor's.
    Ok(Metadata::read_json(&folder.join("processor_config.json"))?.section("image_processor"))
}

/// `path` is the model's folder, or the projector's GGUF file.
pub(crate) fn read(config: Config, path: &Path, shape: EncoderShape) -> Result<Processor> {
    let EncoderShape { mut layout, patch, factor, bidirectional } = shape;
    let from_folder = if config.is_gguf { None } else { Some(read_from_folder(path)?) };
    let settings = Config { metadata: from_folder.as_ref().unwrap_or(config.metadata), ..config };

    let flag = |key| settings.get::<bool>(Name::transformers_only(key));
    if flag("do_pan_and_scan")? == Some(true) || flag("do_resize")? == Some(false) {
        return Err(settings.unsupported("pan and scan, or images that are not resized", "Turn that off."));
    }
    if let Layout::Idefics3 { tile, longest_edge } = &mut layout
        && flag("do_image_splitting")? != Some(false)
    {
        *longest_edge = settings.size(LONGEST_EDGE, Some(4 * *tile as usize))?.min(LONGEST_SIDE) as u32;
    }
    let is_gemma4 = matches!(layout, Layout::Gemma4 { .. });
    let normalizes = flag("do_normalize")?.unwrap_or(!is_gemma4);
    let per_channel = |name, neutral: f32| match settings.get::<&[f32]>(name)? {
        _ if !normalizes => Ok([neutral; 3]),
        None => Ok([0.5; 3]),
        Some(values) => values.try_into().map_err(|_| settings.corrupt("its image mean or deviation is not 3 numbers")),
    };
    let mut processor = Processor {
        layout,
        patch,
        factor,
        filter: read_filter(settings, layout)?,
        mean: per_channel(MEAN, 0.0)?,
        deviation: per_channel(DEVIATION, 1.0)?,
        min_tokens: 0,
        max_tokens: usize::MAX,
        bidirectional,
    };
    if layout.takes_any_size() {
        read_token_range(settings, &mut processor)?;
    }
    Ok(processor)
}

/// The numbers are Pillow's for its resampling filters.
fn read_filter(settings: Config, layout: Layout) -> Result<Filter> {
    let default = match layout {
        Layout::Idefics3 { .. } => 1,
        Layout::Gemma3 { .. } => 2,
        Layout::Qwen { .. } | Layout::Gemma4 { .. } => 3,
    };
    match settings.get::<usize>(Name::transformers_only("resample"))?.unwrap_or(default) {
        1 => Ok(Filter::Lanczos3),
        2 => Ok(Filter::Bilinear),
        3 => Ok(Filter::CatmullRom),
        other => Err(settings.unsupported(format_args!("resampling method {other}"), "Use 1, 2 or 3.")),
    }
}

fn read_token_range(settings: Config, processor: &mut Processor) -> Result<()> {
    let side = processor.token_side();
    if side > LONGEST_TOKEN_SIDE {
        return Err(settings.corrupt(format_args!("a token cannot stand for {side} × {side} pixels")));
    }
    let tokens = |names: [Name; 2]| -> Result<Option<usize>> {
        let pixels = settings.get::<usize>(names[0])?.or(settings.get(names[1])?);
        Ok(pixels.filter(|&pixels| pixels > 0).map(|pixels| pixels / (side * side)))
    };
    let min = tokens([MIN_PIXELS, QWEN_MIN_PIXELS])?;
    let max = tokens([MAX_PIXELS, QWEN_MAX_PIXELS])?.or(settings.get(Name::transformers_only("max_soft_tokens"))?);
    let (min, max) = match processor.layout {
        Layout::Gemma4 { .. } => (1, max.unwrap_or(GEMMA4_TOKENS)),
        _ => (min.unwrap_or(QWEN_MIN_TOKENS), max.unwrap_or(DEFAULT_MAX_TOKENS)),
    };
    processor.limit_tokens(Some(min), Some(max.min(DEFAULT_MAX_TOKENS)));
    Ok(())
}

/// Records the processor's settings, so that a conversion can write them to GGUF.
pub(crate) fn record(processor: &Processor, b: &mut Builder) {
    if let Layout::Idefics3 { longest_edge, .. } = processor.layout {
        b.record_setting(LONGEST_EDGE, longest_edge as usize);
    }
    if processor.layout.takes_any_size() {
        let pixels = processor.token_side().pow(2);
        b.record_sizes([(MIN_PIXELS, processor.min_tokens * pixels), (MAX_PIXELS, processor.max_tokens * pixels)]);
    }
    b.record_setting(MEAN, Value::Floats(processor.mean.into()));
    b.record_setting(DEVIATION, Value::Floats(processor.deviation.into()));
}
