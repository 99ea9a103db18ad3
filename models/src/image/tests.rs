//! The files are Pillow's: see `tests/oracles/image_files.py`.

use std::io::Cursor;

use super::processor::{Filter, Layout};
use super::*;

fn files() -> Vec<(String, Vec<u8>)> {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/image/files")).unwrap().flatten();
    let files = Vec::from_iter(
        files.map(|file| (file.file_name().into_string().unwrap(), std::fs::read(file.path()).unwrap())),
    );
    assert_eq!(files.len(), 12);
    files
}

fn blank(width: u32, height: u32) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image::GrayImage::new(width, height).write_to(&mut file, image::ImageFormat::Png).unwrap();
    file.into_inner()
}

#[test]
fn every_kind_of_file_shows_the_same_picture() {
    for (name, bytes) in files() {
        let image = Image::read(bytes.into()).unwrap();
        let pixels = image.pixels().unwrap();
        assert_eq!([image.size, pixels.dimensions()], [(32, 16); 2], "{name}");
        let square = if name.starts_with("grey") { [76; 3] } else { [255, 0, 0] };
        for (x, y, expected) in [(4, 8, [0; 3]), (28, 13, [255; 3]), (28, 3, square)] {
            let pixel = pixels[(x, y)].0;
            assert!(pixel.iter().zip(expected).all(|(got, wanted)| got.abs_diff(wanted) < 12), "{name}: {pixel:?}");
        }
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    for (name, bytes) in files() {
        for len in [0, 9, bytes.len() / 2, bytes.len() - 20] {
            let error = Image::read(bytes[..len].into()).and_then(|image| image.pixels()).err();
            let message = error.unwrap_or_else(|| panic!("{len} bytes of {name} are taken")).to_string();
            assert!(message.contains("cut short") || message.contains("not an image"), "{message}");
        }
    }
}

#[test]
fn too_many_pixels_are_refused_from_the_header() {
    let (_, mut bytes) = files().into_iter().find(|file| file.0 == "plain.bmp").unwrap();
    bytes[18..26].copy_from_slice(bytemuck::cast_slice(&[9000u32, 8000]));
    let message = Image::read(bytes.into()).unwrap_err().to_string();
    assert!(message.contains("9000×8000") && message.contains("64 megapixels"), "{message}");
}

#[test]
fn the_tiles_are_as_many_as_smolvlms_processor_makes() {
    let mut processor = Processor {
        layout: Layout::Idefics3 { tile: 512, longest_edge: 2048 },
        factor: 4,
        patch: 16,
        filter: Filter::Lanczos3,
        mean: [0.5; 3],
        deviation: [0.5; 3],
        min_tokens: 0,
        max_tokens: usize::MAX,
        bidirectional: Bidirectional::Nowhere,
    };
    let any = usize::MAX;
    for (width, height, most, tiles) in
        [(1, 1, any, 17), (9000, 1, any, 5), (1, 3000, any, 5), (2048, 1025, any, 13), (9, 9, 400, 5), (9, 9, 1, 1)]
    {
        processor.limit_tokens(None, Some(most));
        let image = Image::read(blank(width, height).into()).unwrap();
        assert_eq!([processor.tiles(&image).unwrap().len(), processor.markup(&image).texts.len() - 1], [tiles; 2]);
    }
}
