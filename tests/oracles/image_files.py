#!/usr/bin/env python3
"""Have Pillow save one picture in the ways that people's files come, in models/src/image/files.

    pip install pillow
    tests/oracles/image_files.py

Upright and on white, each is 32×16: black on the left, white on the right, and a grey or red square at the top right.
"""

from pathlib import Path

from PIL import Image

OUT = Path(__file__).parents[2] / "models/src/image/files"


def main() -> None:
    OUT.mkdir(exist_ok=True)
    picture = Image.new("RGB", (32, 16), "white")
    picture.paste("black", (0, 0, 16, 16))
    picture.paste("red", (24, 0, 32, 8))
    for kind in ["png", "bmp", "gif"]:
        picture.save(OUT / f"plain.{kind}")
    picture.save(OUT / "lossless.webp", lossless=True)
    picture.save(OUT / "lossy.webp", quality=95)
    picture.save(OUT / "progressive.jpg", quality=95, progressive=True)
    picture.convert("CMYK").save(OUT / "cmyk.jpg", quality=95)
    picture.convert("P").save(OUT / "palette.png")
    picture.convert("L").save(OUT / "grey.jpg", quality=95)
    picture.convert("L").convert("I").point(lambda value: value * 257).convert("I;16").save(OUT / "grey16.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(OUT / "turned.jpg", quality=95, exif=exif)
    clear = picture.convert("RGBA")
    clear.paste((0, 255, 0, 0), (16, 8, 32, 16))
    clear.save(OUT / "alpha.png")


if __name__ == "__main__":
    main()
