"""What the scheduler knows of a request."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Request:
    """A sequence, of which the first `cached` tokens have been computed. It starts as its prompt.

    Attributes:
        scope: Only requests of the same scope share prefixes.
        is_paused: A paused request gets no tokens, and is the first to be preempted.
        draft: Guesses at the next tokens, which are computed if there is room.
        scores_all: Every token's logits are needed, so no prefix can be reused.
        one_token_steps_from: From this position on, a step takes one of its tokens.
        reusable_tokens: At most so many of its first tokens are shared with other requests, or taken from them.
        turn_ends: Where its system prompt ends, and where the next question would make it differ.
        uses_prompt_cache: It is saved to the prompt cache on disk, if there is one, and restored from it.
        last_turn: Is higher the more recently it had a part in a step.
    """

    tokens: list[int]
    scope: str = ""
    cached: int = 0
    is_paused: bool = False
    draft: list[int] = field(default_factory=list)
    scores_all: bool = False
    one_token_steps_from: int | None = None
    reusable_tokens: int = 2**63
    turn_ends: tuple[int, ...] = ()
    uses_prompt_cache: bool = True
    last_turn: int = 0
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def pending(self) -> int:
        """How many of its tokens the next step could compute."""
        end = len(self.tokens)
        if self.one_token_steps_from is not None:
            end = min(end, max(self.one_token_steps_from, self.cached + 1))
        return end - self.cached
