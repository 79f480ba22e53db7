"""Small random models with vision towers, and what transformers makes of a chat with images."""

import ast
import copy
import importlib.resources
import inspect
import io
import json
import math
import struct
import zlib
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import published
import tiny_configs
import tiny_models
import torch
import transformers
from near_ties import closest_reference
from PIL import Image, ImageOps
from reference import assert_rows_close
from tiny_models import BOUND
from tokenizers import Tokenizer

from ktiree.engine.generation import Generation, Scoring
from ktiree.engine.prompt_images import PromptImages
from ktiree.text.chats import Chat

PLACEHOLDER, VOCABULARY = 258, 264  # The other markers follow the placeholder.
NORMALIZED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}[assistant]"
)


class Tower(NamedTuple):
    config: transformers.PreTrainedConfig
    markers: list[str]  # The placeholder first.
    in_template: str
    image_processor: Any
    processor: str  # The folder of its processor in transformers.


def in_transformers(file, function):
    """Returns a plain function or method from a file that needs torchvision."""
    tree = ast.parse((importlib.resources.files("transformers") / "models" / file).read_text())
    tree.body = [each for each in ast.walk(tree) if getattr(each, "name", "") == function]
    exec(compile(tree, file, "exec"), module := {"math": math})
    return module[function]


class KimiImageProcessor(NamedTuple):
    """transformers' choice of sizes, carried out by Pillow."""

    patch_size: int = 6
    merge_size: int = 2
    max_patches: int = 200

    def to_dict(self):
        return self._asdict() | NORMALIZED

    def __call__(self, images, **_):
        resize, size = in_transformers("kimi_k25/image_processing_kimi_k25.py", "navit_resize"), self.patch_size
        patches, grids = [], []
        for image in images:
            sizes = {"patch_size": size, "merge_kernel_size": self.merge_size, "max_patches": self.max_patches}
            inner, outer = resize(height=image.height, width=image.width, **sizes, max_size_per_side=512)
            (canvas := Image.new("RGB", outer[::-1])).paste(image.resize(inner[::-1], Image.BICUBIC))
            pixels = (np.asarray(canvas) / 255 - NORMALIZED["image_mean"]) / NORMALIZED["image_std"]
            patches.append(torch.tensor(pixels).unfold(0, size, size).unfold(1, size, size).flatten(0, 1))
            grids.append([1, outer[0] // size, outer[1] // size])
        return {"pixel_values": torch.cat(patches).float(), "image_grid_thw": torch.tensor(grids)}


class StepImageProcessor(NamedTuple):
    """transformers' plan of tiles, carried out by Pillow."""

    patch_size: int = 48
    side: int = 64
    max_image_size: int = 300

    def to_dict(self):
        return self._asdict() | NORMALIZED | {"size": {"height": self.side, "width": self.side}}

    def __call__(self, images, **_):
        file = "step3p7/image_processing_step3p7.py"
        planner = SimpleNamespace(_is_extreme_aspect=in_transformers(file, "_is_extreme_aspect"), **self._asdict())
        wholes, tiles, counts, newlines = [], [], [], []
        for image in images:
            plan = in_transformers(file, "_plan_patches")(planner, *image.size, self.side, self.patch_size)
            shrunk, stretched, window, columns, rows, is_padded = plan
            if is_padded:
                image = ImageOps.pad(image, (max(image.size),) * 2, centering=(0, 0))
            wholes.append(self._normalized(image.resize(shrunk, Image.BILINEAR), self.side))
            pixels = np.asarray(image.resize(stretched, Image.BILINEAR))
            for row, column in np.ndindex(rows, columns):
                part = pixels[row * window :, column * window :][:window, :window]
                tiles.append(self._normalized(Image.fromarray(part), self.patch_size))
            counts.append(rows * columns)
            newlines.append([column == columns - 1 and row < rows - 1 for row, column in np.ndindex(rows, columns)])
        inputs = {"pixel_values": torch.stack(wholes), "num_local_patches": counts, "patch_newline_masks": newlines}
        return inputs | ({"pixel_values_local": torch.stack(tiles)} if tiles else {})

    def _normalized(self, image, side):
        pixels = np.asarray(image.resize((side, side), Image.BILINEAR)) / 255
        return torch.tensor((pixels - NORMALIZED["image_mean"]) / NORMALIZED["image_std"]).permute(2, 0, 1).float()


def text_of(family, **changes):
    config = tiny_configs.CONFIGS[family].get_text_config().to_dict()
    return config | {"vocab_size": VOCABULARY} | changes


def _qwen(kind, family, sections, **vision):
    rope = text_of(family)["rope_parameters"] | {"mrope_section": sections, "mrope_interleaved": True}
    vision |= {"depth": 3, "hidden_size": 48, "num_heads": 2, "intermediate_size": 72, "out_hidden_size": 96}
    vision |= {"patch_size": 8, "num_position_embeddings": 49}
    ids = {"image_token_id": PLACEHOLDER, "vision_start_token_id": 259, "vision_end_token_id": 260}
    return Tower(
        kind(text_config=text_of(family, rope_parameters=rope), vision_config=vision, **ids),
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        transformers.Qwen2VLImageProcessorPil(
            patch_size=8, size={"shortest_edge": 256**2 // 16, "longest_edge": 128**2}, **NORMALIZED
        ),
        "qwen3_vl",
    )


LAYERS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
TOWERS = {
    "qwen3_5_moe": _qwen(transformers.Qwen3_5MoeConfig, "qwen3_5_moe", [2, 1, 1]),
    "qwen4_exp": _qwen(transformers.Qwen4ExpConfig, "qwen4_exp", [3, 3, 2]),
    "qwen3_vl_moe": _qwen(transformers.Qwen3VLMoeConfig, "qwen3_vl_moe", [6, 5, 5], deepstack_visual_indexes=[0, 1]),
    "minimax_m3_vl": Tower(  # llama.cpp's converter needs heads of 80 channels.
        transformers.MiniMaxM3VLConfig(
            text_config=text_of("minimax_m3_vl"),
            vision_config=LAYERS | {"hidden_size": 160, "patch_size": 6},
            projector_hidden_size=64,
            image_token_index=PLACEHOLDER,
        ),
        ["]<]image[>[", "]<]start of image[>[", "]<]end of image[>["],
        "]<]image[>[",
        transformers.Qwen2VLImageProcessorPil(  # Its own does the same, with torchvision.
            patch_size=6, size={"shortest_edge": 48**2, "longest_edge": 96**2}, **NORMALIZED
        ),
        "minimax_m3_vl",
    ),
    "gemma4": Tower(
        transformers.Gemma4Config(
            text_config=text_of("gemma4", use_bidirectional_attention="vision", pad_token_id=0),
            vision_config=LAYERS | {"num_key_value_heads": 2, "head_dim": 32, "standardize": True, "patch_size": 4},
            image_token_id=PLACEHOLDER,
            boi_token_id=259,
            eoi_token_id=260,
        ),
        ["<|image|>", "<|image>", "<image|>"],
        "<|image|>",
        transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70),
        "gemma4",
    ),
    "kimi_k25": Tower(
        transformers.Kimi_K25Config(
            text_config=text_of(
                "deepseek_v3", rope_parameters=tiny_configs.YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
            ),
            vision_config=LAYERS | {"hidden_size": 48, "patch_size": 6, "pos_emb_height": 9, "pos_emb_width": 9},
            projection_hidden_size=48,
            image_token_id=PLACEHOLDER,
            tie_word_embeddings=False,
        ),
        ["<|media_pad|>", "<|media_begin|>", "<|media_content|>", "<|media_end|>"],
        "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n",
        KimiImageProcessor(),
        "kimi_k25",
    ),
    "mistral3": Tower(
        transformers.Mistral3Config(
            text_config=text_of("mistral", sliding_window=None),
            vision_config=LAYERS | {"patch_size": 6, "image_size": 96, "hidden_act": "silu"},
            image_token_index=PLACEHOLDER,
            tie_word_embeddings=False,
        ),
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        transformers.PixtralImageProcessorPil(patch_size=12, size={"longest_edge": 96}, **NORMALIZED),
        "pixtral",
    ),
    "glm5_next": Tower(
        transformers.Glm5NextConfig(
            text_config=text_of("glm5_next"),
            vision_config={"depth": 2, "hidden_size": 64, "num_heads": 2, "intermediate_size": 96, "patch_size": 6}
            | {"out_hidden_size": 96, "projection_intermediate_size": 64, "swiglu_limit": 1.5},
            image_token_id=PLACEHOLDER,
        ),
        ["<|image|>", "<|begin_of_image|>", "<|end_of_image|>"],
        "<|begin_of_image|><|image|><|end_of_image|>",
        transformers.Glm5NextImageProcessorPil(patch_size=6, min_image_tokens=16, max_image_tokens=60, **NORMALIZED),
        "glm5_next",
    ),
    "step3p5": Tower(
        transformers.Step3p7Config(
            text_config=text_of("step3p5"),
            vision_config=LAYERS | {"hidden_size": 48, "mlp_ratio": 1.5, "patch_size": 4, "image_size": 64},
            image_token_id=PLACEHOLDER,
        ),
        ["<im_patch>", "<im_start>", "<im_end>", "<patch_start>", "<patch_end>", "<patch_newline>"],
        "<im_patch>",
        StepImageProcessor(),
        "step3p7",
    ),
}


def picture(width, height, seed=0):
    """Smooth blots of colour."""
    blots = np.random.default_rng(seed).integers(0, 256, (height // 8 + 2, width // 8 + 2, 3), np.uint8)
    return Image.fromarray(blots).resize((width, height), Image.BILINEAR)


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png_that_declares(width, height):
    """A few bytes, which hold one pixel."""
    file = file_of(Image.new("RGB", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def asking(*parts):
    """A user's message of these texts and images."""
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each} for each in parts
    ]
    return {"role": "user", "content": content}


PICTURES = [picture(190, 110), picture(30, 53, seed=1)]  # Most processors shrink the one, and enlarge the other.
REPLY = list(b"Quite")
CHAT = [asking("Look: ", PICTURES[0], "and"), {"role": "assistant", "content": "Yes"}, asking(PICTURES[1], "Alike?")]


def _as_moonshot_names_them(tensors):
    """transformers reads these names, but garbles them when it saves."""
    for name in list(tensors):
        new = name.replace("model.blocks.", "model.layers.").replace("encoder.patch_embed", "patch_embed")
        tensors[new.replace("model.mm_projector", "mm_projector")] = tensors.pop(name)


def template_with(image):
    return TEMPLATE.replace("IMAGE", "{{ " + json.dumps(image) + " }}")


def save(tower, folder, *, seed=0):
    model = tiny_models.random_model(copy.deepcopy(tower.config), seed)
    for key, tensor in model.state_dict().items():
        if key.endswith(("std_bias", "std_scale")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.ndim > 3:  # A convolution has more inputs than its last axis.
            tensor.normal_(std=tensor[0].numel() ** -0.5)
        elif key.endswith("k_proj.bias") and tower.config.model_type == "minimax_m3_vl":
            tensor.mul_(3)  # It has an effect only through RoPE, which turns few of this tower's channels far.
        elif "pos" in key and "emb" in key:
            tensor.normal_(std=0.5)
    model.save_pretrained(folder)
    if tower.config.model_type == "kimi_k25":
        published.edit_tensors(folder / "model.safetensors", _as_moonshot_names_them)
    unused = [f"<unused{index}>" for index in range(PLACEHOLDER + len(tower.markers), VOCABULARY)]
    tiny_models.save_tokenizer(folder, tower.markers + unused, template_with(tower.in_template))
    (folder / "preprocessor_config.json").write_text(json.dumps(tower.image_processor.to_dict()))
    return folder


def reference_inputs(tower, folder, messages=CHAT):
    """Returns the prompt's tokens, and the model's other arguments."""
    text = ""
    images = [
        part["image"] for each in messages if each["role"] == "user" for part in each["content"] if "image" in part
    ]
    inputs = dict(tower.image_processor(images, return_tensors="pt"))
    placeholder, first, second = [*tower.markers, ""][:3]
    processor = SimpleNamespace(image_token=placeholder, image_processor=tower.image_processor)
    vars(processor).update(boi_token=first, eoi_token=second, image_break_token=first, image_end_token=second)
    vars(processor).update(IMAGE_TOKEN=placeholder, VISION_START_TOKEN=first, VISION_END_TOKEN=second)
    vars(processor).update(patch_size=6, spatial_merge_size=2)
    if isinstance(sizes := tower.image_processor, StepImageProcessor):
        whole, tile = (placeholder * (side // 16) ** 2 for side in (sizes.side, sizes.patch_size))
        vars(processor).update(image_feature_placeholder=whole, patch_feature_placeholder=tile)
    spell = in_transformers(f"{tower.processor}/processing_{tower.processor}.py", "replace_image_token")
    spelt = (spell(processor, inputs, index) for index in range(len(images)))
    for message in messages:
        parts = message["content"] if message["role"] == "user" else [{"text": message["content"]}]
        written = (part.get("text") or tower.in_template.replace(placeholder, next(spelt)) for part in parts)
        text += f"[{message['role']}]{''.join(written)}</s>"
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(f"{text}[assistant]").ids, inputs


def as_function(model, tokens, inputs):
    inputs = inputs | {"mm_token_type_ids": (torch.tensor([tokens]) == PLACEHOLDER).long()}
    taken = inspect.signature(model.forward).parameters
    return lambda ids: model(ids, **{key: value for key, value in inputs.items() if key in taken})


def assert_matches_transformers(model, tower, folder):
    """Returns the logits of `CHAT` and `REPLY`."""
    tokens, inputs = reference_inputs(tower, folder)
    assert model.tokenize(CHAT) == tokens
    tiny_models.never_expand(model)
    logits = prefilled_logits(model, REPLY)
    reference = as_function(tiny_models.reference_model(folder), tokens + REPLY, inputs)
    assert_rows_close(logits, closest_reference(reference, tokens + REPLY, logits, BOUND), BOUND)
    return logits


def rows_of(model, image):
    """Runs the tower alone."""
    (placed,) = model._parts.chats.encode(Chat.of([asking(image)])).images
    calls = model._parts.engine.images.tower.encode(placed.image.tiles)
    try:
        while True:
            next(calls)
    except StopIteration as end:
        return end.value


def _run(model, job_for, messages):
    tokens, placed = model._parts.chats.encode(Chat.of(messages))
    job = job_for(tokens)
    job.images = PromptImages(placed, model._parts.chats.tower)
    model._parts.engine.run(job)
    return job


def prefilled_logits(model, reply=(), messages=CHAT):
    """Returns those of each token of the prompt and the reply."""
    vocabulary = model._parts.runner.model.vocab_size
    return _run(model, lambda tokens: Scoring([*tokens, *reply], vocabulary), messages).logits


def decoded_logits(model, reply, messages=CHAT):
    """Returns those after the prompt, and after each token of the reply."""
    rows = []

    def next_token(logits):
        rows.append(logits.array[0].copy())
        return [*reply, 0][len(rows) - 1]

    _run(model, lambda tokens: Generation(tokens, next_token, len(reply) + 1), messages)
    return np.stack(rows)
