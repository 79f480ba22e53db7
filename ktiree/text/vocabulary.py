"""What a model's files say about text: its tokenizer, special tokens, chat template and sampling."""

from dataclasses import dataclass, field
from typing import Any

from ktiree.text.tokenizer import Tokenizer

# Files often list only some of a model's end tokens. These end a turn in every model that has them,
TURN_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "[e~[", "<|return|>", "<|call|>", "<|end|>"),
    "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
)
# and these unless they are ordinary text, as `</s>` is for Qwen. GLM ends its turn by naming the next.
ADDED_TURN_ENDS = ("</s>", "<eos>", "[EOS]", "[EOT]", "<|user|>", "<|observation|>")


@dataclass(frozen=True)
class Vocabulary:
    """Bundles store the fields by name."""

    tokenizer: Tokenizer | str  # Or why there is none.
    special_tokens: dict[str, str] = field(default_factory=dict)  # By role, such as "eos_token".
    end_tokens: list[Any] = field(default_factory=list)
    chat_template: str | None = None
    generation: dict[str, Any] = field(default_factory=dict)  # As `generation_config.json` has it.
