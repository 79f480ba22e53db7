"""Image files as people have them, and files that must be refused."""

import base64
import contextlib
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny_towers import file_of, picture, png_that_declares

import ktiree
from ktiree.images.decoding import MAX_FILE_BYTES, decode, file_bytes

RED, GREEN, BLUE, WHITE, GREY = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (100, 100, 100)


def quarters(mode, *colours):
    """Top left, top right, bottom left and bottom right."""
    image = Image.new(mode, (64, 32))
    for index, colour in enumerate(colours):
        image.paste(Image.new(mode, (32, 16), colour), (32 * (index % 2), 16 * (index // 2)))
    return image


def turned(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return file_of(COLOURS, "JPEG", exif=exif, quality=95)


def png_of_16_bits(colour_type, samples):
    """Pillow writes these only in grey."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + (row.astype(np.uint16) * 257).astype(">u2").tobytes() for row in np.asarray(samples))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 64, 32, 16, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


COLOURS = quarters("RGB", RED, GREEN, BLUE, GREY)
PALETTE, GREYS = COLOURS.quantize(4), quarters("L", 0, 100, 255, 100)
ALPHA = quarters("RGBA", (*RED, 255), (0, 0, 0, 0), (0, 0, 0, 155), (*BLUE, 255))
FILES = {
    **{
        format: (file_of(COLOURS, format), [RED, GREEN, BLUE, GREY]) for format in ("PNG", "JPEG", "WEBP", "GIF", "BMP")
    },
    "upside down": (turned(3), [GREY, BLUE, GREEN, RED]),
    "on its side": (turned(6), [BLUE, RED, GREY, GREEN]),
    "alpha": (file_of(ALPHA), [RED, WHITE, GREY, BLUE]),
    "WebP with alpha": (file_of(ALPHA, "WEBP", lossless=True), [RED, WHITE, GREY, BLUE]),
    "grey with alpha": (file_of(quarters("LA", (100, 255), (0, 0), (0, 155), (255, 9))), [GREY, WHITE, GREY, WHITE]),
    "palette": (file_of(PALETTE, transparency=PALETTE.getpixel((0, 0))), [WHITE, GREEN, BLUE, GREY]),
    "grey": (file_of(GREYS, "JPEG"), [(0, 0, 0), GREY, WHITE, GREY]),
    "16 bits of grey": (png_of_16_bits(0, GREYS), [(0, 0, 0), GREY, WHITE, GREY]),
    "16 bits of colour": (png_of_16_bits(2, COLOURS), [RED, GREEN, BLUE, GREY]),
    "CMYK": (file_of(COLOURS.convert("CMYK"), "JPEG"), [RED, GREEN, BLUE, GREY]),
    "progressive": (file_of(COLOURS, "JPEG", progressive=True), [RED, GREEN, BLUE, GREY]),
    "animation": (file_of(COLOURS, "GIF", save_all=True, append_images=[GREYS]), [RED, GREEN, BLUE, GREY]),
    "phone's two views": (file_of(COLOURS, "MPO", save_all=True, append_images=[GREYS]), [RED, GREEN, BLUE, GREY]),
}


@pytest.mark.parametrize("name", FILES)
def test_what_a_viewer_would_show(name):
    file, expected = FILES[name]
    pixels = np.asarray(decode(file))
    height, width, _ = pixels.shape
    assert (width, height) == ((32, 64) if name == "on its side" else (64, 32))
    np.testing.assert_allclose(
        pixels[height // 4 :: height // 2, width // 4 :: width // 2].reshape(4, 3), expected, atol=6
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *((file_of(picture(99, 99), format)[:-900], "damaged") for format in ("PNG", "JPEG", "WEBP", "GIF", "BMP")),
        (b"", "none of PNG, JPEG"),
        (file_of(COLOURS, "TIFF"), "none of PNG, JPEG"),
        (png_that_declares(40_000, 40_000), "limit of 50,000,000"),
        (png_that_declares(8_000, 8_000), "8,000 by 8,000 pixels, and the limit is 50,000,000"),
        (png_that_declares(10_000, 10_000), "limit is 50,000,000"),
        (png_that_declares(2010, 10), "at most 200 times"),
        (bytes(MAX_FILE_BYTES + 1), "limit of 32 MiB"),
        ("https://example.com/cat.png", "no other URL or path is opened"),
        (__file__, "no other URL or path is opened"),
        ("data:image/png;base64,A", "not valid base64"),
        (np.zeros((4, 4, 3)), "not ndarray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_refusals(source, message):
    with pytest.raises(ktiree.ArgumentError, match=message):
        decode(file_bytes(source))


def test_base64_with_line_breaks_and_without_padding():
    file = file_of(COLOURS)[:-1] + b"\0" * 2
    assert file_bytes("data:image/png;base64," + base64.encodebytes(file).decode().rstrip("=\n")) == file


@given(name=st.sampled_from(list(FILES)), changes=st.dictionaries(st.integers(0, 200), st.integers(0, 255)))
def test_a_damaged_file_gives_pixels_or_our_error(name, changes):
    file = bytes(changes.get(at, byte) for at, byte in enumerate(FILES[name][0]))
    with contextlib.suppress(ktiree.ArgumentError):
        assert decode(file).mode == "RGB"
