"""The Starlette application and its HTTP endpoints."""

import contextlib
import datetime
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

import prometheus_client
from pydantic import AliasChoices, BaseModel, Field, StrictInt
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ktiree.errors import ContextError
from ktiree.runtime import arrays
from ktiree.server.access import Access, AccessControl
from ktiree.server.body import Body
from ktiree.server.chat_completions import ChatBody
from ktiree.server.exchange import Endpoint, Exchange
from ktiree.server.messages import MessagesBody
from ktiree.server.page import page_routes
from ktiree.server.refusals import ApiError, Json, json_response
from ktiree.server.responses import ResponsesBody
from ktiree.server.service import Service, parsed
from ktiree.server.text_completions import TextBody
from ktiree.text.chats import Chat

_APIS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": TextBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_MIN_TOKEN_LIMIT = 2**18


class _Text(BaseModel):
    prompt: str | None = None
    content: str | None = None  # llama-server's name for the prompt.
    add_special_tokens: bool = Field(True, validation_alias=AliasChoices("add_special_tokens", "add_special"))
    parse_special: Literal[True] = True


class _Tokens(BaseModel):
    tokens: Annotated[list[StrictInt], Field(max_length=2**21, fail_fast=True)]


def application(service: Service, access: Access) -> Starlette:
    started = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
    # The model card has the fields of both APIs, since each client ignores those of the other.
    card = {"id": service.name, "object": "model", "created": int(started.timestamp()), "owned_by": "ktiree"}
    card |= {"type": "model", "display_name": service.name, "created_at": started.isoformat(), "lifecycle": "active"}
    modalities = ["text", "image"] if service.parts.chats.tower else ["text"]
    card |= {"max_model_len": service.parts.engine.context, "input_modalities": modalities}

    async def models(_: Request) -> Response:
        page = {"has_more": False, "first_id": service.name, "last_id": service.name}
        return json_response({"object": "list", "data": [card]} | page)

    async def model(request: Request) -> Response:
        if request.path_params["name"] != service.name:
            return ApiError(404, f"the only model is {service.name}", code="model_not_found").response("")
        return json_response(card)

    async def health(_: Request) -> Response:
        has_failed = service.parts.engine.is_closed
        return json_response({"status": "failed"}, 503) if has_failed else json_response({"status": "ok"})

    async def metrics(_: Request) -> Response:
        report = prometheus_client.generate_latest(service.metrics.registry)
        return Response(report, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    posts = {path: partial(Exchange.generate, kind=kind) for path, kind in _APIS.items()}
    posts["/tokenize"] = partial(Exchange.answer, compute=_tokenize)
    posts["/detokenize"] = partial(Exchange.answer, compute=_detokenize)
    posts["/apply-template"] = partial(Exchange.answer, compute=_apply_template)
    posts["/v1/messages/count_tokens"] = partial(Exchange.answer, compute=_count_tokens)
    routes = [Route(path, Endpoint(service, respond), methods=["POST"]) for path, respond in posts.items()]
    routes += [Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
    routes += [Route("/health", health), Route("/metrics", metrics)]
    routes += page_routes()
    middleware = [Middleware(AccessControl, access)]
    if origins := access.origins:
        middleware.insert(0, Middleware(CORSMiddleware, list(origins), allow_methods=["*"], allow_headers=["*"]))
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_such_endpoint})


def _tokenize(service: Service, data: bytes) -> Json:
    given = parsed(_Text, data)
    text = given.content if given.prompt is None else given.prompt
    if text is None:
        tokens = _chat_tokens(service, ChatBody, data)
    else:
        with _token_limit(service) as limit:
            tokens = service.parts.text.tokenizer.encode(text, is_raw=given.add_special_tokens, context=limit)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.parts.engine.context}


def _detokenize(service: Service, data: bytes) -> Json:
    """Returns the tokens' text under both vLLM's key, "prompt", and llama-server's, "content"."""
    tokens = arrays.token_ids("tokens", parsed(_Tokens, data).tokens, service.parts.runner.model.vocab_size)
    return dict.fromkeys(["prompt", "content"], service.parts.text.tokenizer.decode(tokens))


def _apply_template(service: Service, data: bytes) -> Json:
    return {"prompt": service.parts.text.tokenizer.decode(_chat_tokens(service, ChatBody, data))}


def _count_tokens(service: Service, data: bytes) -> Json:
    return {"input_tokens": len(_chat_tokens(service, MessagesBody, data))}


def _chat_tokens(service: Service, kind: type[Body], data: bytes) -> list[int]:
    _, completion = service.translate(kind, data)
    chat = Chat.with_settings(completion.prompts[0]["messages"], completion.settings)
    with _token_limit(service) as limit:
        return service.parts.chats.encode(chat, limit).tokens


@contextlib.contextmanager
def _token_limit(service: Service) -> Iterator[int]:
    """Yields the token limit for counting. It bounds memory, yet lets an agent count a chat that overflows."""
    limit = max(2 * service.parts.engine.context, _MIN_TOKEN_LIMIT)
    try:
        yield limit
    except ContextError:
        raise ContextError(f"there are more than {limit:,} tokens, which is the limit for counting them") from None


async def _no_such_endpoint(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    response = ApiError(error.status_code, f"there is no route {request.method} {path}").response(path)
    response.headers.update(error.headers or {})
    return response
