"""Builds byte-level BPE tokenizers, for files that hold less than a `tokenizer.json` does."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

# The pre-tokenizer regexes, under the names that GGUF files give them.
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_SUFFIX}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+"
_WORDS_WITH_ACCENTS = rf"{_SUFFIX}|[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}\p{{M}}]+"
_PUNCTUATION_AND_SLASHES = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}"
_PUNCTUATION = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_KIMI_WORDS = "(?:" + _CASED_WORDS.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") + f"){_SUFFIX}?"
LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "lfm2")
_SPLITS_BY_NAMES = {
    ("gpt-2", "phi-2", "olmo", "mpt"): [_GPT2],
    ("starcoder", "refact", "smollm", "command-r", "minerva-7b"): [r"\p{N}", _GPT2],
    (*LLAMA3, "dbrx", "smaug-bpe", "glm4"): [rf"{_WORDS}|\p{{N}}{{1,3}}|{_PUNCTUATION}"],
    ("qwen2", "deepseek-r1-qwen", "stablelm2", "hunyuan"): [rf"{_WORDS}|\p{{N}}|{_PUNCTUATION}"],
    ("qwen35",): [rf"{_WORDS_WITH_ACCENTS}|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"],
    ("tekken", "pixtral"): [rf"{_CASED_WORDS}|\p{{N}}|{_PUNCTUATION_AND_SLASHES}"],
    ("gpt-4o", "minimax-m2"): [rf"(?:{_CASED_WORDS}){_SUFFIX}?|\p{{N}}{{1,3}}|{_PUNCTUATION_AND_SLASHES}"],
    ("kimi-k2",): [
        rf"\p{{Han}}+|{_KIMI_WORDS}|\p{{N}}{{1,3}}|{_PUNCTUATION}",
    ],
    ("deepseek-v3", "joyai-llm", "hunyuan-dense"): [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+|"
        rf" ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}",
    ],
    ("deepseek-coder",): [
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        r"\p{N}",
    ],
}
SPLITS = {name: patterns for names, patterns in _SPLITS_BY_NAMES.items() for name in names}

# Byte-level BPE writes each byte as a printable character. Unprintable bytes map to the code points from 256 on.
_HIDDEN_BYTES = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + index for index, byte in enumerate(_HIDDEN_BYTES)}
BYTE_OF_CHARACTER = {chr(_SPELLING.get(byte, byte)): byte for byte in range(256)}


def spelled(data: bytes) -> str:
    return data.decode("latin-1").translate(_SPELLING)


def implied_merges(best_first: Iterable[str], ids: dict[str, int]) -> list[tuple[str, str]]:
    """Returns merges for a SentencePiece or tiktoken vocabulary, where any split of a token into two is a merge."""
    cuts = ((token[:at], token[at:]) for token in best_first for at in range(1, len(token)))
    return [(left, right) for left, right in cuts if left in ids and right in ids]


def byte_pair_tokenizer(
    ids: dict[str, int], merges: list[tuple[str, str]], patterns: list[str], *, whole_words_first: bool
) -> Any:
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=whole_words_first))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
