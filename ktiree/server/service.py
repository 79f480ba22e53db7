"""The model behind the routes: admits requests, and makes the engine's jobs of their bodies."""

import asyncio
import codecs
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pydantic_core
from pydantic import BaseModel

from ktiree.engine.generation import Generation
from ktiree.engine.model import Model, job_for, parts_of
from ktiree.server.completion import MOST_CHOICES, Body, Completion
from ktiree.server.history import for_template
from ktiree.server.metrics import Metrics
from ktiree.server.refusals import Json, RefusalError

_Result = TypeVar("_Result")
_Parsed = TypeVar("_Parsed", bound=BaseModel)

_HELPERS = 4  # Threads. A long prompt then holds up no short one.


class Service:
    """Args:
    most_requests: Beyond so many that run or wait, each choice counting as one, more are refused.
    draft: For every request.
    """

    def __init__(self, model: Model, name: str, most_requests: int, draft: Model | str | None = None) -> None:
        self.parts, self.name, self.metrics = parts_of(model), name, Metrics()
        self._most_requests, self._draft, self._in_progress = most_requests, draft, 0
        self._helpers = ThreadPoolExecutor(_HELPERS, "ktiree-server")
        self.metrics.in_progress.set_function(lambda: self._in_progress)

    def admit(self, count: int) -> None:
        if self.parts.engine.is_closed:
            raise RefusalError(503, "the model's engine has failed; restart the server")
        if self._in_progress + count > self._most_requests:
            raise RefusalError(503, f"the server is at its limit of {self._most_requests} requests; try again later")
        self._in_progress += count

    def release(self, count: int) -> None:
        self._in_progress -= count

    async def aside(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """For work that grows with a request, and would hold up the others' streams."""
        return await asyncio.get_running_loop().run_in_executor(self._helpers, function, *arguments)

    def translate(self, kind: type[Body], data: bytes) -> tuple[Body, Completion]:
        body = parsed(kind, data)
        completion = body.completion()
        choices, most = len(completion.prompts) * completion.copies, min(MOST_CHOICES, self._most_requests)
        if choices > most:
            raise RefusalError(400, f"the request asks for {choices} choices, and the limit is {most}")
        for prompt in completion.prompts:
            if "messages" in prompt:
                prompt["messages"] = for_template(prompt["messages"], self.parts.text)
        return body, completion

    def jobs(self, completion: Completion, *, streams: bool) -> list[Generation]:
        seed = completion.settings["seed"]

        def job(prompt: Json, copy: int) -> Generation:
            settings = completion.settings | {"draft": self._draft, "seed": None if seed is None else seed + copy}
            return job_for(self.parts, prompt, settings, streams=streams, scores_prompt=completion.scores_prompt)

        return [job(prompt, copy) for prompt in completion.prompts for copy in range(completion.copies)]


def parsed(kind: type[_Parsed], data: bytes) -> _Parsed:
    try:
        fields = pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise RefusalError(400, f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise RefusalError(400, "the body must be a JSON object")
    for name, remedy in kind.lacking.items() if issubclass(kind, Body) else ():
        if fields.get(name):
            raise RefusalError(400, f"{name} is not supported; {remedy}", parameter=name)
    return kind.model_validate(fields)
