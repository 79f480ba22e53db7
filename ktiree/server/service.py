"""Admits requests, and turns their bodies into jobs for the engine."""

import asyncio
import codecs
import dataclasses
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pydantic_core
from pydantic import BaseModel

from ktiree.engine.generation import Generation
from ktiree.engine.model import Model, parts_of, prompt_for
from ktiree.engine.settings import generation_for
from ktiree.server.body import UNLIMITED_TOKENS, Body, BodyWithMessages
from ktiree.server.completion import MAX_CHOICES, Completion
from ktiree.server.history import for_template
from ktiree.server.metrics import Metrics
from ktiree.server.refusals import ApiError, Json
from ktiree.server.unsupported import refuse_unsupported

_Result = TypeVar("_Result")
_Parsed = TypeVar("_Parsed", bound=BaseModel)

# A large body takes much memory while it is tokenized, so few are prepared at once. Small ones do not wait for them.
_LARGE_BODY_BYTES, _THREADS_FOR_LARGE, _THREADS_FOR_SMALL = 2**18, 4, 32
MAX_ECHOED_LOGPROBS = 2**20  # Over all choices, the alternatives included. Each takes about 300 bytes.


class Service:
    """One served model. `defaults` are keywords of `Model.chat`, for requests that omit them."""

    def __init__(self, model: Model, name: str, max_requests: int, defaults: Json | None = None) -> None:
        self.parts, self.name, self.metrics = parts_of(model), name, Metrics(parts_of(model).engine)
        self._max_requests, self._in_progress = max_requests, 0
        self._own_defaults = {name: value for name, value in (defaults or {}).items() if value is not None}
        self._for_large = ThreadPoolExecutor(_THREADS_FOR_LARGE, "ktiree-server")
        self._for_small = ThreadPoolExecutor(_THREADS_FOR_SMALL, "ktiree-server")
        self.metrics.in_progress.set_function(lambda: self._in_progress)

    def admit(self, count: int) -> None:
        """Counts choices against the limit on running and waiting requests, or refuses them."""
        if self.parts.engine.is_closed:
            raise ApiError(503, "the model's engine has failed; restart the server")
        if self._in_progress + count > self._max_requests:
            raise ApiError(503, f"the server is at its limit of {self._max_requests} requests; try again later")
        self._in_progress += count

    def release(self, count: int) -> None:
        self._in_progress -= count

    async def in_thread(self, body_bytes: int, work: Callable[[], _Result]) -> _Result:
        """Runs work that grows with a request's size in a thread pool, so that it blocks no other request's stream."""
        helpers = self._for_large if body_bytes > _LARGE_BODY_BYTES else self._for_small
        return await asyncio.get_running_loop().run_in_executor(helpers, work)

    def translate(self, kind: type[Body], data: bytes, tenant: str = "") -> tuple[Body, Completion]:
        """Parses a request and applies the defaults. Requests of different tenants share no cached prefix."""
        body = parsed(kind, data)
        completion = body.completion()
        choices, limit = len(completion.prompts) * completion.copies, min(MAX_CHOICES, self._max_requests)
        if choices > limit:
            raise ApiError(400, f"the request asks for {choices} choices, and the limit is {limit}")
        for prompt in completion.prompts:
            if "messages" in prompt:
                prompt["messages"] = for_template(prompt["messages"], self.parts.text)
        text, given = self.parts.text, {name: each for name, each in completion.settings.items() if each is not None}
        defaults: Json = {"max_tokens": body.default_max_tokens} | self._defaults()
        settings = defaults | given | body.token_settings(text.end_tokens, self.parts.runner.model.vocab_size)
        if isinstance(body, BodyWithMessages):
            effort = {"reasoning_effort": text.nearest_effort(completion.effort)} if completion.effort else {}
            settings["template_args"] = text.with_own_switch(
                defaults.get("template_args", {}) | effort | given["template_args"]
            )
        else:
            settings |= {"template_args": None, "reasoning_budget": None}
        if settings.get("reasoning_budget") == UNLIMITED_TOKENS:
            del settings["reasoning_budget"]
        if tenant or "cache_salt" in settings:
            settings["cache_salt"] = json.dumps([tenant, settings.get("cache_salt")])
        return body, dataclasses.replace(completion, settings=settings)

    def jobs(self, completion: Completion, body: Body) -> Iterator[Generation]:
        """Yields a job for each choice. The choices of one prompt share its tokens and its compiled grammar."""
        echoed = 0
        for request in completion.prompts:
            if isinstance(request.get("prompt"), str) and not completion.adds_special_tokens:
                tokenizer, context = self.parts.text.tokenizer, self.parts.engine.context
                request = {"prompt": tokenizer.encode(request["prompt"], is_raw=False, context=context) or ""}
            prompt = prompt_for(self.parts, request, completion.settings)
            settings = prompt.settings
            if completion.scores_prompt and "logprobs" in settings:
                echoed += completion.copies * len(prompt.tokens) * (1 + settings["logprobs"])
                if echoed > MAX_ECHOED_LOGPROBS:
                    problem = f"echo would give {echoed:,} logprobs or more, and the limit is {MAX_ECHOED_LOGPROBS:,}"
                    remedy = "lower logprobs or n, or send fewer prompts at once"
                    raise ApiError(400, f"{problem}; {remedy}", parameter="logprobs")
            for copy in range(completion.copies):
                seed = {"seed": settings["seed"] + copy} if "seed" in settings else {}
                own = prompt._replace(settings=settings | seed)
                job = generation_for(self.parts, own, streams=bool(body.stream), scores_prompt=completion.scores_prompt)
                job.keeps_stop_string = bool(body.include_stop_str_in_output)
                yield job

    def _defaults(self) -> Json:
        """Returns the default settings. The temperature is 1, as in the APIs, unless the server or model sets one."""
        text = self.parts.text
        is_settled = text.defaults_to_greedy or "temperature" in text.default_sampling
        return ({} if is_settled else {"temperature": 1.0}) | self._own_defaults


def parsed(kind: type[_Parsed], data: bytes) -> _Parsed:
    try:
        fields = pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    if issubclass(kind, Body):
        refuse_unsupported(fields, kind.unsupported)
    return kind.model_validate(fields)
