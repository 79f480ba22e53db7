"""The fields that the requests of all APIs have, with those that vLLM and llama-server add to them."""

import abc
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, StrictInt

from ktiree.server.completion import Answering, Completion, Items, StopStrings, Writer
from ktiree.server.refusals import Json, RefusalError
from ktiree.server.structured import StructuredFields
from ktiree.server.unsupported import IN_EVERY_API, RAW_PROMPT, Unsupported

ALL_THE_CONTEXT = 2**31 - 1
_BUDGET_NAMES = ("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")
_PASSED_ON = ("temperature", "top_p", "min_p", "min_tokens", "logit_bias", "cache_salt")


class Body(StructuredFields, abc.ABC):
    """A field that is neither declared nor `unsupported` cannot change the answer, and is ignored."""

    unsupported: ClassVar[dict[str, Unsupported]] = IN_EVERY_API
    default_max_tokens: ClassVar[int] = ALL_THE_CONTEXT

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
    def writer(self, answering: Answering) -> Writer: ...

    def settings(self, own_schema: Json | None = None) -> Json:
        """Returns these fields as keywords of `Model.generate`. Other servers take -1 for no limit and for no seed."""
        limits = self.max_completion_tokens, self.max_output_tokens, self.max_tokens, self.n_predict
        limit = next((each for each in limits if each not in (None, -1)), ALL_THE_CONTEXT if -1 in limits else None)
        own = {
            "max_tokens": limit,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": None if self.seed is None or self.seed == -1 else self.seed % 2**63,
            "stop": self.stop or None,
        }
        return {name: getattr(self, name) for name in _PASSED_ON} | own | self._penalties() | self.structure(own_schema)

    def token_settings(self, end_tokens: frozenset[int], vocabulary: int) -> Json:
        """Returns the keywords that depend on the model's `end_tokens` and on the size of its `vocabulary`."""
        settings: Json = {}
        if self.ignore_eos or self.stop_token_ids:
            own = [] if self.ignore_eos else [token for token in end_tokens if 0 <= token < vocabulary]
            settings["end_tokens"] = [*own, *(self.stop_token_ids or ())]
        if self.allowed_token_ids:
            if not 0 <= min(self.allowed_token_ids) <= max(self.allowed_token_ids) < vocabulary:
                raise RefusalError(400, "allowed_token_ids has an id outside the model's vocabulary")
            settings["banned_tokens"] = list(set(range(vocabulary)).difference(self.allowed_token_ids))
        return settings

    def _penalties(self) -> Json:
        if None not in (both := {self.repetition_penalty, self.repeat_penalty}) and len(both) > 1:
            raise RefusalError(400, "repeat_penalty is another name for repetition_penalty; give one of them")
        neutral = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
        if self.repeat_last_n == 0:
            return neutral
        penalties = {name: getattr(self, name) for name in neutral}
        if self.repeat_penalty is not None:
            penalties["repetition_penalty"] = self.repeat_penalty
        is_penalized = any(value not in (None, neutral[name]) for name, value in penalties.items())
        if is_penalized and self.repeat_last_n not in (None, -1):
            message = "repeat_last_n is not supported; a penalty counts all earlier tokens, as with -1"
            raise RefusalError(400, message, parameter="repeat_last_n")
        return penalties


class BodyWithMessages(Body):
    """The request of an API whose prompt goes through the chat template."""

    unsupported: ClassVar = Body.unsupported | RAW_PROMPT

    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_budget: int | None = Field(None, validation_alias=AliasChoices(*_BUDGET_NAMES))

    def settings(self, own_schema: Json | None = None) -> Json:
        """A budget of -1 is none, whatever the server's default."""
        budget = ALL_THE_CONTEXT if self.reasoning_budget == -1 else self.reasoning_budget
        return super().settings(own_schema) | {"reasoning_budget": budget}

    def template_args(self, thinks: bool | None, effort: str | None) -> Json:
        """Templates have two names for the switch. The request's `chat_template_kwargs` win."""
        if thinks is None and effort is not None:
            thinks = effort != "none"
        given = {"enable_thinking": thinks, "thinking": thinks}
        given |= self.model_dump(include={"add_generation_prompt", "continue_final_message"})
        return {name: value for name, value in given.items() if value is not None} | (self.chat_template_kwargs or {})
