"""A checkpoint's text metadata: its tokenizer, special tokens, chat template and generation config."""

from dataclasses import dataclass, field
from typing import Any

from ktiree.text.tokenizer import Tokenizer

# Checkpoints often list only some of a model's end tokens. These end a turn in every model that has them.
TURN_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "[e~[", "<|return|>", "<|call|>", "<|end|>"),
    "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
)
# These end a turn only as added tokens: for Qwen, `</s>` is ordinary text. GLM ends a turn with the next role.
ADDED_TURN_ENDS = ("</s>", "<eos>", "[EOS]", "[EOT]", "<|user|>", "<|observation|>")


@dataclass(frozen=True)
class Vocabulary:
    """A model's text metadata. Bundles store these fields by name."""

    tokenizer: Tokenizer | str  # A string is the reason why there is none.
    special_tokens: dict[str, str] = field(default_factory=dict)  # By role, such as "eos_token".
    end_tokens: list[Any] = field(default_factory=list)
    chat_template: str | None = None
    generation: dict[str, Any] = field(default_factory=dict)  # The contents of `generation_config.json`.
