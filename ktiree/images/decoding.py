"""Turns an untrusted file into RGB pixels, within limits that are checked before it is decoded."""

import base64
import binascii
import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ktiree.errors import ArgumentError
from ktiree.utils.arguments import require

MAX_FILE_BYTES = 2**25
MAX_PIXELS = 50_000_000
MAX_ASPECT_RATIO = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def file_bytes(source: object) -> bytes:
    """Returns the file that was given as bytes, or as a data: URL."""
    if isinstance(source, str):
        head, _, payload = source.partition(",")
        is_inline = head.lower().startswith("data:") and head.lower().endswith(";base64")
        require(is_inline, "an image's URL must begin as data:image/png;base64, does; no other URL or path is opened")
        try:
            source = base64.b64decode(payload + "==")
        except (binascii.Error, ValueError) as error:
            raise ArgumentError(f"the image's data: URL is not valid base64: {error}") from None
    if not isinstance(source, bytes | bytearray | memoryview):
        raise ArgumentError(f"an image must be a PIL image, a file's bytes or a data: URL, not {type(source).__name__}")
    require(len(source) <= MAX_FILE_BYTES, f"the image's file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return bytes(source)


def decode(source: bytes | Image.Image) -> Image.Image:
    """Returns the image upright, on white, in 8-bit RGB. Of an animation, that is the first frame."""
    try:
        image = Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
        _check_size(*image.size)
        return _as_rgb(ImageOps.exif_transpose(image))
    except ArgumentError:
        raise
    except UnidentifiedImageError:
        raise ArgumentError(f"the image is damaged, or is none of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ArgumentError(f"the image has more pixels than the limit of {MAX_PIXELS:,}; scale it down") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ArgumentError(f"the image is truncated or damaged: {error}") from None


def _check_size(width: int, height: int) -> None:
    size = f"the image is {width:,} by {height:,} pixels"
    require(width * height <= MAX_PIXELS, f"{size}, and the limit is {MAX_PIXELS:,} pixels; scale it down")
    is_too_narrow = max(width, height) > MAX_ASPECT_RATIO * min(width, height) or not width
    require(not is_too_narrow, f"{size}, and one side may be at most {MAX_ASPECT_RATIO} times the other")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these to 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    paper, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    paper.paste(layer, mask=layer)
    return paper
