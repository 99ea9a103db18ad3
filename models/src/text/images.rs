//! Prompts with images. An image's place is a marker, which its processor's text and tiles then replace.

use std::borrow::Cow;

use super::Text;
use crate::error::{Error, Result};
use crate::image::{Image, Processor, TILE_TOKEN};

/// Marks an image's place in a raw prompt.
const MEDIA: &str = "<__media__>";

impl Text {
    /// Lets prompts hold images.
    pub fn see_with(&mut self, processor: Processor) -> Result<()> {
        let marker = processor.marker();
        if !matches!(self.encode(marker, false, true)[..], [id] if self.is_control(id)) {
            return Err(Error::Corrupt(format!(
                "the model has no {marker} token, so the projector is another model's."
            )));
        }
        self.template.iter_mut().for_each(|template| template.mark_images(marker));
        self.processor = Some(processor);
        Ok(())
    }

    /// How it sees images, if it does.
    pub fn processor(&self) -> Result<&Processor> {
        self.processor.as_ref().ok_or_else(|| {
            Error::Image(
                "this model takes only text, and an image was sent. Use a vision model, with its --mmproj.".into(),
            )
        })
    }

    /// Like [`Text::encode`], with an image for each `<__media__>`. A tile's tokens are [`TILE_TOKEN`].
    pub fn encode_media(&self, text: &str, images: &[Image]) -> Result<Vec<u32>> {
        self.encode_around(text, MEDIA, &Vec::from_iter(images), |run| run.into())
    }

    /// What lies between control tokens passes through `rewrite`.
    pub(super) fn encode_around(
        &self,
        text: &str,
        marker: &str,
        images: &[&Image],
        rewrite: impl Fn(&str) -> Cow<str>,
    ) -> Result<Vec<u32>> {
        let (markers, mut pieces) = (text.matches(marker).count(), text.split(marker));
        if markers != images.len() {
            return Err(Error::Image(format!(
                "the prompt has {markers} {marker} markers but {} images. Send one for each.",
                images.len()
            )));
        }
        let (mut ids, mut pending) = (Vec::new(), pieces.next().unwrap_or_default().to_owned());
        for (image, after) in images.iter().zip(pieces) {
            let processor = self.processor()?;
            for (index, markup) in processor.markup(image).iter().enumerate() {
                // Control tokens stand on both sides of a tile, so the text tokenizes as it would in one piece.
                if index > 0 {
                    self.tokenizer.encode_with_controls(&std::mem::take(&mut pending), &rewrite, &mut ids);
                    ids.extend(std::iter::repeat_n(TILE_TOKEN, processor.tile_tokens));
                }
                pending += markup;
            }
            pending += after;
        }
        self.tokenizer.encode_with_controls(&pending, &rewrite, &mut ids);
        Ok(self.with_bos(ids))
    }
}
