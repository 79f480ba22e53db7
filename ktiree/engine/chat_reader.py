"""Turns a chat into tokens and images. It runs on the caller's thread, so that decoding stalls no step."""

import hashlib
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ktiree.engine.prompt_images import Image, PlacedImage
from ktiree.engine.recent import RecentItems
from ktiree.errors import ArgumentError, CheckpointError, ContextError
from ktiree.modeling.vision import VisionTower
from ktiree.text.chats import Chat
from ktiree.text.codec import TextCodec
from ktiree.text.image_places import encode_with_placeholders, placeholder_id, without_images

_KEPT_PIXEL_BYTES = 2**28  # Each turn of a conversation sends its images again.
_decoding = threading.Semaphore(2)  # The largest image takes 0.6 GB meanwhile.
_NO_TOWER = (
    "it was loaded without a vision tower, which needs an mmproj file beside a GGUF file, or the image processor's "
    "config beside safetensors"
)


class EncodedChat(NamedTuple):
    tokens: list[int]
    images: list[PlacedImage]


class ChatReader:
    """Thread-safe. Without a `tower`, it refuses a user's image and leaves out a tool's."""

    def __init__(self, text: TextCodec, tower: VisionTower | None, tower_hash: Callable[[], str]) -> None:
        self._text, self.tower, self._tower_hash = text, tower, tower_hash
        self._recent = RecentItems[Image](_KEPT_PIXEL_BYTES)

    def encode(self, chat: Chat, context: int | None = None) -> EncodedChat:
        """With a `context`, it stops decoding images as soon as they cannot fit."""
        if not (chat.images and (tower := self.tower)):
            return EncodedChat(
                self._text.encode_chat(without_images(chat, _NO_TOWER) if chat.images else chat, context), []
            )
        outline, order = encode_with_placeholders(self._text, chat, tower.markers, context)
        placeholder, placed, done = placeholder_id(self._text, tower.markers), [], 0
        tokens: list[int] = []
        for index in order:
            try:
                image = self._read(chat.images[index], tower)
            except ArgumentError as error:
                raise ArgumentError(f"image {index + 1}: {error}" if len(order) > 1 else str(error)) from None
            at = outline.index(placeholder, done)
            tokens += outline[done:at]
            placed.append(PlacedImage(image, len(tokens) + np.flatnonzero(np.array(image.tokens) == placeholder)))
            tokens, done = tokens + image.tokens, at + 1
            if context is not None and len(tokens) > context:
                raise ContextError(f"the images take more tokens than the {context} that the context holds; send fewer")
        return EncodedChat(tokens + outline[done:], placed)

    def _read(self, source: object, tower: VisionTower) -> Image:
        from PIL.Image import Image as PillowImage  # Most programs never need Pillow.

        from ktiree.images.decoding import decode, file_bytes

        given = source if isinstance(source, PillowImage) else file_bytes(source)
        file_hash = hashlib.sha256(given).hexdigest() if isinstance(given, bytes) else None
        if file_hash and (known := self._recent.get(file_hash)):
            return known
        with _decoding:
            tiles = tower.resize.tiles(decode(given), tower.unit)
        digest = hashlib.sha256(
            repr([self._tower_hash(), tiles.per_row, [each.shape for each in tiles.pixels]]).encode()
        )
        for tile in tiles.pixels:
            digest.update(np.ascontiguousarray(tile).data)
        tokens = self._text.tokenizer.encode(tower.markers.spell(tiles, tower.unit), is_raw=False)
        if tokens.count(placeholder_id(self._text, tower.markers)) != tower.num_rows(tiles):
            raise CheckpointError(f"the model's tokenizer does not read {tower.markers.placeholder} as one token")
        image = Image(digest.hexdigest(), tiles, tokens)
        if file_hash:
            self._recent.put(file_hash, image, sum(each.size for each in tiles.pixels))
        return image
