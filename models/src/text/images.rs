//! Prompts with images. A marker holds each image's place, and is replaced by the image's markup and tile tokens.

use std::borrow::Cow;

use super::Text;
use crate::error::{Error, Result};
use crate::image::{Image, Markup, Processor, TILE_TOKEN};

/// Marks an image's place in a raw prompt.
const MEDIA_MARKER: &str = "<__media__>";

impl Text {
    /// Lets prompts hold images, which `processor` prepares. The vocabulary must have the processor's marker.
    pub fn see_with(&mut self, processor: Processor) -> Result<()> {
        let marker = processor.marker();
        if !self.encode(marker, false, true).iter().all(|&id| self.is_control(id)) {
            return Err(Error::Corrupt(format!(
                "the model has no {marker} token, so the projector is another model's."
            )));
        }
        if let Ok(template) = &mut self.template {
            template.mark_images(marker);
        }
        self.processor = Some(processor);
        Ok(())
    }

    /// The image processor, or an error if the model takes only text.
    pub fn processor(&self) -> Result<&Processor> {
        self.processor.as_ref().ok_or_else(|| {
            Error::Image(
                "this model takes only text, and an image was sent. Use a vision model, with its --mmproj.".into(),
            )
        })
    }

    /// Like [`Text::encode`], with an image for each `<__media__>`. A tile's tokens are [`TILE_TOKEN`].
    pub fn encode_media(&self, text: &str, images: &[Image]) -> Result<Vec<u32>> {
        self.encode_around(text, MEDIA_MARKER, &Vec::from_iter(images), |run| run.into())
    }

    /// Encodes `text` with the next of `images` in place of each `marker`. The text between control tokens passes
    /// through `rewrite`.
    pub(super) fn encode_around(
        &self,
        text: &str,
        marker: &str,
        images: &[&Image],
        rewrite: impl Fn(&str) -> Cow<str>,
    ) -> Result<Vec<u32>> {
        let markers = text.matches(marker).count();
        if markers != images.len() {
            return Err(Error::Image(format!(
                "the prompt has {markers} {marker} markers but {} images. Send one for each.",
                images.len()
            )));
        }
        let mut ids = Vec::new();
        let mut pieces = text.split(marker);
        // The text since the last tile, which has not been tokenized yet.
        let mut pending = pieces.next().unwrap_or_default().to_owned();
        for (image, after) in images.iter().zip(pieces) {
            let Markup { texts, tile_tokens } = self.processor()?.markup(image);
            for (index, markup) in texts.iter().enumerate() {
                // A tile goes between each two pieces of markup. Control tokens stand on both sides of it, so cutting
                // the text there does not change its tokens.
                if index > 0 {
                    self.tokenizer.encode_with_controls(&std::mem::take(&mut pending), &rewrite, &mut ids);
                    ids.extend(std::iter::repeat_n(TILE_TOKEN, tile_tokens));
                }
                pending += markup;
            }
            pending += after;
        }
        self.tokenizer.encode_with_controls(&pending, &rewrite, &mut ids);
        Ok(self.with_bos(ids))
    }
}
