"""The scheduler's view of a request."""

from dataclasses import dataclass, field

from ktiree.engine.prompt_images import PromptImages


@dataclass(eq=False)
class Request:
    """A sequence being computed. `tokens` starts as the prompt, and grows with the reply."""

    tokens: list[int]
    scope: str = ""  # Only requests of the same scope share prefixes.
    cached: int = 0  # The number of tokens computed so far.
    is_paused: bool = False  # A paused request is not scheduled, and is the first to be preempted.
    draft: list[int] = field(default_factory=list)  # Speculative tokens, which are verified if the step has room.
    needs_all_logits: bool = False  # Needs the logits at every position, so it cannot reuse a prefix.
    one_token_steps_from: int | None = None  # From this position on, each step computes only one of its tokens.
    reusable_tokens: int = 2**63  # The longest prefix that it may share with other requests, in either direction.
    turn_ends: tuple[int, ...] = ()  # Where its system prompt ends, and where the next question would diverge.
    uses_prompt_cache: bool = True  # Whether it is saved to and restored from the on-disk prompt cache.
    last_scheduled: int = 0  # Higher if it was scheduled more recently, and 0 if it never was.
    images: PromptImages | None = None
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def cache_ids(self) -> list[int]:
        """Returns the ids by which its keys and values are cached: its tokens, with those of images told apart."""
        return self.images.cache_ids(self.tokens) if self.images else self.tokens

    @property
    def pending(self) -> int:
        """Returns how many of its tokens the next step could compute."""
        end = self.images.computable_until(self.cached, len(self.tokens)) if self.images else len(self.tokens)
        if self.one_token_steps_from is not None:
            end = min(end, max(self.one_token_steps_from, self.cached + 1))
        return end - self.cached
