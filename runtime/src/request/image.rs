//! Images in a request.

use std::path::Path;

use crate::{Error, Result};

/// A PNG, JPEG, WebP, GIF or BMP file of up to 64 megapixels. Clones share its bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Image(pub(crate) tallow_models::image::Image);

impl Image {
    /// Checks a file's header. Its pixels are decoded, and may turn out damaged, when a request uses it.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Result<Image> {
        Ok(Image(tallow_models::image::Image::read(bytes.into().into())?))
    }

    /// Reads a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Image> {
        let path = path.as_ref();
        let bytes =
            std::fs::read(path).map_err(|cause| Error::Io(format!("cannot read {}: {cause}.", path.display())))?;
        Image::new(bytes).map_err(|cause| Error::Invalid(format!("{}: {cause}", path.display())))
    }
}

#[doc(hidden)]
impl From<Image> for tallow_models::image::Image {
    fn from(image: Image) -> Self {
        image.0
    }
}
