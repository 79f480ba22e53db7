"""Reads the tokenizer, special tokens, chat template and sampling settings that lie beside safetensors files."""

import re
from pathlib import Path
from typing import Any

from ktiree.checkpoints.small_files import read_json, read_text
from ktiree.errors import CheckpointError
from ktiree.text.chat_template import with_tool_template
from ktiree.text.tokenizer import Tokenizer
from ktiree.text.vocabulary import Vocabulary

TEXT_FILES = (
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # JSON can spell half of a pair.


def read_vocabulary(folder: Path) -> Vocabulary:
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    settings |= read_json(folder / "tokenizer_config.json", optional=True)
    generation = read_json(folder / "generation_config.json", optional=True)
    if (ends := generation.get("eos_token_id")) is None:
        ends = read_json(folder / "config.json").get("eos_token_id")
    tokenizer: Tokenizer | str
    if (folder / "tokenizer.json").exists():
        tokenizer = read_tokenizer(folder / "tokenizer.json")
    elif (folder / "tiktoken.model").exists():
        from ktiree.checkpoints.safetensors.tiktoken_file import read_tiktoken

        tokenizer = read_tiktoken(folder / "tiktoken.model", settings)
    else:
        tokenizer = "this model has no tokenizer.json or tiktoken.model; save its tokenizer into the model's folder"
    special_tokens = _special_tokens(folder, settings)
    # DeepSeek says so only here, and not in `tokenizer.json`.
    if isinstance(tokenizer, Tokenizer) and isinstance(adds_beginning := settings.get("add_bos_token"), bool):
        beginning = special_tokens.get("bos_token")
        if beginning and tokenizer.id_of(beginning) is not None:
            tokenizer.begin_texts_with(beginning if adds_beginning else None)
    return Vocabulary(
        tokenizer,
        special_tokens,
        ends if isinstance(ends, list) else [ends],
        _template_source(folder, settings),
        generation,
    )


def read_tokenizer(path: Path) -> Tokenizer:
    return Tokenizer.from_json(read_text(path), path)


def _special_tokens(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    given = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    tokens = {key: token for key, token in given.items() if key.endswith("_token") and isinstance(token, str)}
    for key, token in tokens.items():
        if _SURROGATE.search(token):
            raise CheckpointError(f"{folder}: the tokenizer's {key} is not valid Unicode")
    return tokens


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file)
    source = settings.get("chat_template")
    if isinstance(source, list):
        named = {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
        return with_tool_template(named.get("default"), named.get("tool_use"))
    return source if isinstance(source, str) else None
