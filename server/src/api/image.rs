//! Decodes the base64 images in requests.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use tallow::Image;

use super::failure::Failure;

const LENIENT: GeneralPurposeConfig = GeneralPurposeConfig::new()
    .with_decode_padding_mode(DecodePaddingMode::Indifferent)
    .with_decode_allow_trailing_bits(true);
const BASE64: GeneralPurpose = GeneralPurpose::new(&base64::alphabet::STANDARD, LENIENT);

pub fn not_inline() -> Failure {
    Failure::invalid("Tallow fetches no URL and reads no path or stored file. Send the image's bytes, in base64.")
}

/// Base64 in either alphabet, with or without line breaks, and with or without `data:…,` before it.
pub fn decode(text: &str) -> Result<Image, Failure> {
    let text = text.trim_start();
    let is_data = text.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
    let digits = if is_data { text.split_once(',').unwrap_or_default().1 } else { text };
    let standard = digits.bytes().filter(|digit| !digit.is_ascii_whitespace()).map(|digit| match digit {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    });
    match BASE64.decode(Vec::from_iter(standard)) {
        Ok(bytes) => Ok(Image::new(bytes)?),
        Err(_) if digits.contains([':', '.']) => Err(not_inline()),
        Err(cause) => Err(Failure::invalid(format!("an image is not valid base64: {cause} Send its bytes in base64."))),
    }
}
