"""What a model's files say about text: its tokenizer, special tokens, chat template and sampling."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any  # Or a string that says why there is none.
    special_tokens: dict[str, str] = field(default_factory=dict)  # By role, such as "eos_token".
    end_tokens: list[Any] = field(default_factory=list)
    chat_template: str | None = None
    generation: dict[str, Any] = field(default_factory=dict)
