"""Reads the tokenizer, special tokens, chat template and sampling settings that lie beside safetensors files."""

from pathlib import Path
from typing import Any

from ktiree.checkpoints.small_files import read_json, read_text
from ktiree.errors import CheckpointError
from ktiree.text.vocabulary import Vocabulary

TEXT_FILES = (
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)


def read_vocabulary(folder: Path) -> Vocabulary:
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    settings |= read_json(folder / "tokenizer_config.json", optional=True)
    generation = read_json(folder / "generation_config.json", optional=True)
    ends = generation.get("eos_token_id", read_json(folder / "config.json").get("eos_token_id"))
    if (folder / "tokenizer.json").exists():
        tokenizer = read_tokenizer(folder / "tokenizer.json")
    elif (folder / "tiktoken.model").exists():
        from ktiree.checkpoints.safetensors.tiktoken_file import read_tiktoken

        tokenizer = read_tiktoken(folder / "tiktoken.model", settings)
    else:
        tokenizer = "this model has no tokenizer.json or tiktoken.model; save its tokenizer into the model's folder"
    return Vocabulary(
        tokenizer,
        _special_tokens(settings),
        ends if isinstance(ends, list) else [ends],
        _template_source(folder, settings),
        generation,
    )


def read_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    source = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing more specific.
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from None
    # A tokenizer saved after training can still have these on.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file)
    source = settings.get("chat_template")
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(named, {}).get("template")
    return source if isinstance(source, str) else None
