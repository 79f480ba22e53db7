"""Builds a tokenizer from a GGUF file's metadata."""

from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers

from ktiree.errors import ArgumentError
from ktiree.text.byte_pairs import LLAMA3, SPLITS, byte_pair_tokenizer, implied_merges
from ktiree.text.chat_template import with_tool_template
from ktiree.text.tokenizer import Tokenizer
from ktiree.text.vocabulary import TURN_ENDS, Vocabulary

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_WHOLE_WORDS_FIRST = (*LLAMA3, "glm4", "tekken", "pixtral", "kimi-k2", "gpt-4o")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # llama.cpp's defaults for the `llama` kind.
_SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def gguf_vocabulary(metadata: dict[str, Any]) -> Vocabulary:
    given = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens = _list(given, "tokens", str, None)
    kinds = _list(given, "token_type", int, len(tokens)) or [_NORMAL] * len(tokens)
    ids = {role: _token_id(given, role) for role in (*_ROLES.values(), "eot", "eom")}
    named = {role: tokens[id] for role, id in ids.items() if isinstance(id, int) and 0 <= id < len(tokens)}
    # Exporters have given these every type, and a template must be able to spell them.
    controls = {*TURN_ENDS, *(named[role] for role in ("bos", "eos", "eot", "eom") if len(named.get(role, "")) > 2)}
    if given.get("pre") == "glm4":
        controls |= {"<|user|>", "<|observation|>"}
    kinds = [_CONTROL if token in controls else kind for token, kind in zip(tokens, kinds, strict=True)]
    return Vocabulary(
        _tokenizer(given, tokens, kinds, named),
        {role: named[key] for role, key in _ROLES.items() if key in named},
        [ids["eos"], ids["eot"], ids["eom"], *_list(given, "eos_token_ids", int, None)],  # The list is Ollama's.
        _chat_template(metadata),
        _generation_config(metadata),
    )


def _token_id(given: dict[str, Any], role: str) -> int | None:
    id = given.get(f"{role}_token_id", _SENTENCEPIECE_IDS.get(role) if given.get("model") == "llama" else None)
    if id is not None and type(id) is not int:
        raise ArgumentError(f"tokenizer.ggml.{role}_token_id must be an integer, not {id!r}")
    return id


def _flag(given: dict[str, Any], key: str, default: bool) -> bool:
    if (value := given.get(key, default)) not in (True, False):
        raise ArgumentError(f"tokenizer.ggml.{key} must be true or false, not {value!r}")
    return bool(value)


def _chat_template(metadata: dict[str, Any]) -> str | None:
    keys = "tokenizer.chat_template", "tokenizer.chat_template.tool_use"
    for key in keys:
        if not isinstance(metadata.get(key, ""), str):
            raise ArgumentError(f"{key} must be a string")
    return with_tool_template(*map(metadata.get, keys))


def _generation_config(metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns the file's sampling settings. GGUF has no `do_sample`, so any such setting turns sampling on."""
    keys = {name: f"general.sampling.{key}" for name, key in _SAMPLING_KEYS.items()}
    settings = {name: metadata[key] for name, key in keys.items() if key in metadata}
    if settings:
        settings["do_sample"] = True
    if (penalty := metadata.get("general.sampling.penalty_repeat")) is not None:
        settings["repetition_penalty"] = penalty
    return settings


def _tokenizer(given: dict[str, Any], tokens: list[str], kinds: list[int], named: dict[str, str]) -> Tokenizer | str:
    """Returns the tokenizer, or the reason why there is none."""
    kind, pre = given.get("model"), given.get("pre")
    if kind not in ("gpt2", "llama", "gemma4") or not tokens:
        return f"this file's tokenizer ({kind}) is not supported, so it can only give logits"
    ids = {token: id for id, token in reversed(list(enumerate(tokens)))}
    # Writers leave out an empty list, which is right for a vocabulary of single bytes.
    if kind != "llama" and pre != "kimi-k2" and "merges" not in given and kinds.count(_NORMAL) > 256:
        return "this file lacks tokenizer.ggml.merges, so it can only give logits; convert the model again"
    if kind == "llama":
        scores = _list(given, "scores", float, len(tokens)) or [0.0] * len(tokens)
        merges = _merges_by_score(ids, scores, kinds)
        tokenizer = _sentence_pieces(ids, merges, named, _flag(given, "add_space_prefix", True))
    elif kind == "gemma4":
        tokenizer = _sentence_pieces(ids, _listed_merges(given, ids), named, _flag(given, "add_space_prefix", False))
    else:
        if pre is None:
            return (
                "this file lacks tokenizer.ggml.pre, so it can only give logits; to supply it, write "
                '{"tokenizer.ggml.pre": NAME} to a file named like the model, with .overrides.json added'
            )
        patterns = SPLITS.get(str(pre))
        if patterns is None:
            return f"this file's pre-tokenizer ({pre}) is not supported, so it can only give logits"
        merges = _listed_merges(given, ids)
        if not merges and pre == "kimi-k2":  # As in any tiktoken vocabulary, a token's id is its rank.
            merges = _merges_by_score(ids, [-id for id in range(len(tokens))], kinds)
        tokenizer = byte_pair_tokenizer(ids, merges, patterns, whole_words_first=pre in _WHOLE_WORDS_FIRST)
        if pre in ("qwen2", "olmo", "minimax-m2"):  # llama.cpp's vectors for qwen35 keep combining marks apart.
            tokenizer.normalizer = normalizers.NFC()

    listed = [(token, kind) for token, kind in zip(tokens, kinds, strict=True) if _UNKNOWN <= kind <= _USER_DEFINED]
    tokenizer.add_tokens([AddedToken(token, special=kind != _USER_DEFINED, normalized=False) for token, kind in listed])
    result = Tokenizer(tokenizer)
    if _flag(given, "add_bos_token", kind != "gpt2" or pre in (*LLAMA3, "tekken", "pixtral")) and "bos" in named:
        result.set_bos_token(named["bos"])
    return result


def _listed_merges(given: dict[str, Any], ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = [merge.partition(" ")[::2] for merge in _list(given, "merges", str, None)]
    if not all(left in ids and right in ids and left + right in ids for left, right in pairs):
        raise ArgumentError("tokenizer.ggml.merges names tokens that the vocabulary lacks")
    return pairs


def _merges_by_score(ids: dict[str, int], scores: Sequence[float], kinds: Sequence[int]) -> list[tuple[str, str]]:
    # The longest real pieces have a few dozen characters.
    pieces = sorted(
        (piece for piece, id in ids.items() if kinds[id] == _NORMAL and len(piece) < 256),
        key=lambda piece: -scores[ids[piece]],
    )
    return implied_merges(pieces, ids)


def _sentence_pieces(
    ids: dict[str, int], merges: list[tuple[str, str]], named: dict[str, str], space_first: bool
) -> Any:
    model = models.BPE(ids, merges, unk_token=named.get("unknown"), fuse_unk=True, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    tokenizer.normalizer = normalizers.Sequence(
        [*([normalizers.Prepend(space)] * space_first), normalizers.Replace(" ", space)]
    )
    steps = [
        decoders.Replace(space, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=int(space_first)),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _list(given: dict[str, Any], key: str, kind: type, length: int | None) -> list[Any]:
    values = given.get(key, [])
    if not isinstance(values, list) or (
        values and (not isinstance(values[0], kind) or length not in (None, len(values)))
    ):
        raise ArgumentError(
            f"tokenizer.ggml.{key} must be a list of {kind.__name__}" + " for each token" * bool(length)
        )
    return values
