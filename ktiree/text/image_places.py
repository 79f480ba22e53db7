"""Renders a chat that has images, and finds where each of them goes."""

import re
import secrets

from ktiree.errors import ArgumentError, CheckpointError
from ktiree.images.markers import ImageMarkers
from ktiree.text.chats import Chat
from ktiree.text.codec import TextCodec
from ktiree.text.markers import Trusted

LEFT_OUT = "[image left out: this model reads only text]"


def without_images(chat: Chat, reason: str) -> Chat:
    """For a model that takes none: refuses a user's image. A note replaces a tool's, so that its agent can go on."""

    def note(role: str, index: int) -> dict[str, str]:
        if role != "tool":
            raise ArgumentError(f"a {role}'s message has an image, but this model reads only text: {reason}")
        return {"type": "text", "text": LEFT_OUT}

    return Chat(chat.with_image_parts(note).messages, chat.tools, chat.template_args)


def placeholder_id(text: TextCodec, markers: ImageMarkers) -> int:
    if (token := text.tokenizer.id_of(markers.placeholder)) is None:
        raise CheckpointError(f"the model's tokenizer lacks {markers.placeholder}, which stands for an image")
    return token


def encode_with_placeholders(
    text: TextCodec, chat: Chat, markers: ImageMarkers, context: int | None
) -> tuple[list[int], list[int]]:
    """Returns the chat's tokens with one placeholder for each image, and the images' indices in that order.

    The template writes a user's images, if it knows how. Few do so in a tool's result, which gets the same as text.
    """
    placeholder, spelling = placeholder_id(text, markers), Trusted(markers.in_template)

    def marked(for_user: str) -> Chat:
        return chat.with_image_parts(lambda role, _: {"type": for_user if role == "user" else "text", "text": spelling})

    for for_user in (Trusted("image"), "text"):  # The guard would take that word for the inside of `<image>`.
        try:
            tokens = text.encode_chat(marked(for_user), context, reserved=markers.placeholder)
        except (ArgumentError, CheckpointError):
            if for_user == "text":
                raise
            continue
        if tokens.count(placeholder) == len(chat.images) == len(order := _order(text, chat)):
            return tokens, order
    raise ArgumentError("the model's chat template does not show each of these images once")


def _order(text: TextCodec, chat: Chat) -> list[int]:
    """Templates may reorder messages, such as the results of calls."""
    if len(chat.images) == 1:
        return [0]
    tag = str(10**19 + secrets.randbelow(9 * 10**19))
    numbered = chat.with_image_parts(lambda _, index: {"type": "text", "text": f"{tag}{index:04}"})
    return list(dict.fromkeys(map(int, re.findall(rf"{tag}(\d{{4}})", text.render_chat(numbered)))))
