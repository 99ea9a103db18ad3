//! Decoding an image file to the pixels that a viewer would show.

use std::fmt;
use std::io::Cursor;
use std::sync::Arc;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbaImage};

use crate::error::{Error, Result};

const MAX_PIXELS: u64 = 64 << 20;

/// The bytes of a PNG, JPEG, WebP, GIF or BMP file whose header has been checked. Clones share them.
#[derive(Clone, PartialEq)]
pub struct Image {
    bytes: Arc<[u8]>,
    /// Its width and height, once its EXIF orientation has been applied.
    pub(super) size: (u32, u32),
}

fn unreadable(cause: ImageError) -> Error {
    Error::Image(match cause {
        ImageError::Unsupported(_) => {
            "the data is not an image that Tallow reads. Send PNG, JPEG, WebP, GIF or BMP.".into()
        }
        ImageError::Limits(_) => "the image is too large: the most is 64 megapixels. Scale it down.".into(),
        cause => format!("the image is cut short or damaged ({}). Send it again.", cause.to_string().trim()),
    })
}

fn decoder(bytes: &[u8]) -> Result<impl ImageDecoder, ImageError> {
    let mut reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    let mut limits = Limits::default();
    // A pixel may have four channels of 16 bits. The rest is room for a decoder's own buffers.
    limits.max_alloc = Some(10 * MAX_PIXELS);
    reader.limits(limits);
    reader.into_decoder()
}

/// Whether a JPEG file has its end marker. The decoder would make up the missing part of a file that is cut short.
fn jpeg_is_complete(mut bytes: &[u8]) -> bool {
    const FILL: u8 = 0xff;
    const START_OF_IMAGE: u8 = 0xd8;
    const END_OF_IMAGE: u8 = 0xd9;
    const START_OF_SCAN: u8 = 0xda;

    // A thumbnail has an end marker of its own, so the segments before the first scan are stepped over.
    while let [0xff, marker, high, low, ..] = *bytes
        && marker != START_OF_SCAN
    {
        let len = match marker {
            FILL => 1,
            START_OF_IMAGE => 2,
            _ => 2 + usize::from(u16::from_be_bytes([high, low])),
        };
        bytes = bytes.get(len..).unwrap_or_default();
    }
    bytes.windows(2).any(|marker| marker == [0xff, END_OF_IMAGE])
}

impl Image {
    /// Reads only the header. The kind of file is told from its bytes.
    pub fn read(bytes: Arc<[u8]>) -> Result<Image> {
        let mut decoder = decoder(&bytes).map_err(unreadable)?;
        let (width, height) = decoder.dimensions();
        if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
            return Err(Error::Image(format!(
                "the image has {width}×{height} pixels, but must have from one pixel to 64 megapixels. Scale it down."
            )));
        }
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let swaps_sides = matches!(decoder.orientation(), Ok(Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH));
        drop(decoder);
        Ok(Image { bytes, size: if swaps_sides { (height, width) } else { (width, height) } })
    }

    /// Its width times its height.
    pub fn pixel_count(&self) -> u64 {
        u64::from(self.size.0) * u64::from(self.size.1)
    }

    /// Decodes the image: upright, with 8 bits a channel, and with any transparency laid on a white background.
    pub(super) fn pixels(&self) -> Result<RgbaImage> {
        if image::guess_format(&self.bytes).is_ok_and(|format| format == ImageFormat::Jpeg)
            && !jpeg_is_complete(&self.bytes)
        {
            return Err(Error::Image("the image is cut short: its JPEG data has no end. Send it again.".into()));
        }
        let mut decoder = decoder(&self.bytes).map_err(unreadable)?;
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
        image.apply_orientation(orientation);
        let has_alpha = image.color().has_alpha();
        let mut pixels = image.into_rgba8();
        if !has_alpha {
            return Ok(pixels);
        }
        for [colour @ .., alpha] in pixels.as_chunks_mut::<4>().0 {
            let opacity = u32::from(*alpha);
            *colour = colour.map(|value| 255 - ((u32::from(255 - value) * opacity + 127) / 255) as u8);
            *alpha = 255;
        }
        Ok(pixels)
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Image({}×{}, {} bytes)", self.size.0, self.size.1, self.bytes.len())
    }
}
