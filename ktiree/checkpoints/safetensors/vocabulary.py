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
    "chat_template.json",
    "generation_config.json",
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # JSON can spell half of a pair.


def read_vocabulary(folder: Path) -> Vocabulary:
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    settings |= read_json(folder / "tokenizer_config.json", optional=True)
    generation = read_json(folder / "generation_config.json", optional=True)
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
    if (adds_beginning := settings.get("add_bos_token")) not in (True, False, None):
        raise CheckpointError(f"{folder}: the tokenizer's add_bos_token must be true or false, not {adds_beginning!r}")
    if isinstance(tokenizer, Tokenizer) and adds_beginning is not None:
        beginning = special_tokens.get("bos_token")
        if beginning and tokenizer.id_of(beginning) is not None:
            tokenizer.set_bos_token(beginning if adds_beginning else None)
    return Vocabulary(
        tokenizer,
        special_tokens,
        _end_tokens(folder, generation),
        _template_source(folder, settings),
        generation,
    )


def read_tokenizer(path: Path) -> Tokenizer:
    return Tokenizer.from_json(read_text(path), path)


def _end_tokens(folder: Path, generation: dict[str, Any]) -> list[int]:
    """Returns the generation config's ids, or else those of the config or of the text model inside it."""
    if (ends := generation.get("eos_token_id")) is None:
        config = read_json(folder / "config.json")
        if (ends := config.get("eos_token_id")) is None and isinstance(text := config.get("text_config"), dict):
            ends = text.get("eos_token_id")
    ids = [each for each in (ends if isinstance(ends, list) else [ends]) if each is not None]
    if any(type(each) is not int for each in ids):
        raise CheckpointError(f"{folder}: eos_token_id must be an integer or a list of them, not {ends!r}")
    return ids


def _special_tokens(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    given = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    tokens = {key: token for key, token in given.items() if key.endswith("_token") and isinstance(token, str)}
    for key in ("bos_token", "eos_token", "unk_token", "pad_token"):
        if settings.get(key) is not None and key not in tokens:
            raise CheckpointError(f"{folder}: the tokenizer's {key} must be a string, not {settings[key]!r}")
    for key, token in tokens.items():
        if _SURROGATE.search(token):
            raise CheckpointError(f"{folder}: the tokenizer's {key} is not valid Unicode")
    return tokens


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file)
    source = (settings | read_json(folder / "chat_template.json", optional=True)).get("chat_template")
    if isinstance(source, list):
        named = {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
        if len(named) == len(source) and all(isinstance(template, str) for template in named.values()):
            return with_tool_template(named.get("default"), named.get("tool_use"))
    if source is not None and not isinstance(source, str):
        raise CheckpointError(f"{folder}: the chat_template must be a string, or a list of named templates")
    return source
