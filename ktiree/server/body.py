"""The request fields that all APIs share, including the extensions of vLLM and llama-server."""

import abc
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, StrictInt

from ktiree.server.completion import Completion, Items, ResponseContext, StopStrings, Writer
from ktiree.server.refusals import ApiError, Json
from ktiree.server.structured import StructuredFields
from ktiree.server.unsupported import IN_EVERY_API, RAW_PROMPT, Unsupported

UNLIMITED_TOKENS = 2**31 - 1
_BUDGET_NAMES = ("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")
_PASSED_THROUGH = ("temperature", "top_p", "min_p", "min_tokens", "logit_bias", "cache_salt")


class Body(StructuredFields, abc.ABC):
    """A request's body. A field that is neither declared nor `unsupported` cannot affect the reply, and is ignored."""

    unsupported: ClassVar[dict[str, Unsupported]] = IN_EVERY_API
    default_max_tokens: ClassVar[int] = UNLIMITED_TOKENS

    stream: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    n_predict: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=2**15)] | None = None
    allowed_token_ids: Annotated[list[StrictInt], Field(min_length=1, max_length=2**22, fail_fast=True)] | None = None
    stop: StopStrings = None
    stop_token_ids: Items[StrictInt] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None

    @abc.abstractmethod
    def completion(self) -> Completion: ...

    @abc.abstractmethod
    def writer(self, response_context: ResponseContext) -> Writer: ...

    def settings(self, own_schema: Json | None = None) -> Json:
        """Returns these fields as keywords of `Model.generate`. Other servers take -1 for no limit and for no seed."""
        limits = self.max_completion_tokens, self.max_output_tokens, self.max_tokens, self.n_predict
        limit = next((each for each in limits if each not in (None, -1)), UNLIMITED_TOKENS if -1 in limits else None)
        own = {
            "max_tokens": limit,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": None if self.seed is None or self.seed == -1 else self.seed % 2**63,
            "stop": self.stop or None,
        }
        return (
            {name: getattr(self, name) for name in _PASSED_THROUGH}
            | own
            | self._penalties()
            | self.structure(own_schema)
        )

    def token_settings(self, end_tokens: frozenset[int], vocab_size: int) -> Json:
        """Returns the keywords of `Model.generate` that depend on the model's end tokens and vocabulary size."""
        settings: Json = {}
        if self.ignore_eos or self.stop_token_ids:
            own = [] if self.ignore_eos else [token for token in end_tokens if 0 <= token < vocab_size]
            settings["end_tokens"] = [*own, *(self.stop_token_ids or ())]
        if self.allowed_token_ids:
            if not 0 <= min(self.allowed_token_ids) <= max(self.allowed_token_ids) < vocab_size:
                raise ApiError(400, "allowed_token_ids has an id outside the model's vocabulary")
            settings["banned_tokens"] = list(set(range(vocab_size)).difference(self.allowed_token_ids))
        return settings

    def _penalties(self) -> Json:
        if None not in (both := {self.repetition_penalty, self.repeat_penalty}) and len(both) > 1:
            raise ApiError(400, "repeat_penalty is another name for repetition_penalty; give one of them")
        neutral = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
        if self.repeat_last_n == 0:
            return neutral
        penalties = {name: getattr(self, name) for name in neutral}
        if self.repeat_penalty is not None:
            penalties["repetition_penalty"] = self.repeat_penalty
        is_penalized = any(value not in (None, neutral[name]) for name, value in penalties.items())
        if is_penalized and self.repeat_last_n not in (None, -1):
            message = "repeat_last_n is not supported; a penalty counts all earlier tokens, as with -1"
            raise ApiError(400, message, parameter="repeat_last_n")
        return penalties


class BodyWithMessages(Body):
    """The request of an API whose prompt goes through the chat template."""

    unsupported: ClassVar = Body.unsupported | RAW_PROMPT

    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_budget: int | None = Field(None, validation_alias=AliasChoices(*_BUDGET_NAMES))

    def settings(self, own_schema: Json | None = None) -> Json:
        """Adds the reasoning budget to the settings. A budget of -1 means no limit, whatever the server's default."""
        budget = UNLIMITED_TOKENS if self.reasoning_budget == -1 else self.reasoning_budget
        return super().settings(own_schema) | {"reasoning_budget": budget}

    def template_args(self, thinks: bool | None, effort: str | None) -> Json:
        """Returns the chat template's variables. Templates have two names for thinking; `chat_template_kwargs` wins."""
        if thinks is None and effort is not None:
            thinks = effort != "none"
        given = {"enable_thinking": thinks, "thinking": thinks}
        given |= self.model_dump(include={"add_generation_prompt", "continue_final_message"})
        return {name: value for name, value in given.items() if value is not None} | (self.chat_template_kwargs or {})
