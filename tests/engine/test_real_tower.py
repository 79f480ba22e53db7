"""SmolVLM with its real weights, against transformers in float32."""

import numpy as np
import pytest
import tiny_towers
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from reference import assert_rows_close
from tiny_towers import asking, file_of, picture

import ktiree
from ktiree.text.chats import Chat

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.fixture(scope="module")
def processor():
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(SMOL)
    return transformers.AutoProcessor.from_pretrained(SMOL, image_processor=images)


@pytest.fixture(scope="module")
def model():
    with ktiree.load(SMOL, weights="f32") as model:
        yield model


def inputs_for(processor, messages):
    images = [part["image"] for each in messages for part in each["content"] if "image" in part]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=text, images=images, return_tensors="pt")


def banner(text="", colour="white"):
    """A wide image has the fewest tiles."""
    draw = ImageDraw.Draw(image := Image.new("RGB", (400, 100), colour))
    draw.text((200, 50), text, "black", ImageFont.load_default(60), anchor="mm")
    return image


@pytest.mark.parametrize("size", [(640, 480), (33, 900), (3000, 1001), (512, 512)])
def test_pixels_and_prompt(model, processor, size):
    messages = [asking(picture(*size), "Is that like ", picture(90, 20), "?")]
    expected, (tokens, placed) = inputs_for(processor, messages), model._parts.chats.encode(Chat.of(messages))
    assert tokens == expected["input_ids"][0].tolist()
    pixels = np.stack([tile for each in placed for tile in each.image.tiles.pixels]).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(pixels / 127.5 - 1, expected["pixel_values"][0], atol=1e-6)


def test_logits(model, processor):
    messages = [asking(banner("KITE"), "What does it say?")]
    reference = transformers.AutoModelForImageTextToText.from_pretrained(SMOL, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(**inputs_for(processor, messages)).logits[0].numpy()
    assert_rows_close(tiny_towers.prefilled_logits(model, (), messages), expected, 0.01)


def test_answers_with_quantized_weights():
    ImageDraw.Draw(circle := banner()).ellipse((160, 10, 240, 90), "red")
    questions = [(circle, "What colour is the circle?", "red"), (banner("472", "yellow"), "What is the number?", "472")]
    with ktiree.load(SMOL, weights="int8") as model:
        for image, question, answer in questions:
            assert (
                answer in model.chat([asking(file_of(image, "JPEG"), question)], temperature=0, max_tokens=16).lower()
            )
