"""The routes."""

import datetime
from collections.abc import Collection
from functools import partial

import prometheus_client
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ktiree.server.access import AccessControl
from ktiree.server.chat_completions import ChatBody
from ktiree.server.completion import Body
from ktiree.server.exchange import Endpoint, Exchange
from ktiree.server.messages import MessagesBody
from ktiree.server.refusals import Json, RefusalError, json_response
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


class _Text(BaseModel):
    prompt: str | None = None
    content: str | None = None  # As llama.cpp's server calls it.


def application(service: Service, api_key: str | None = None, origins: Collection[str] = ()) -> Starlette:
    started = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
    # With the fields of both APIs, whose clients pass over the other's.
    card = {"id": service.name, "object": "model", "created": int(started.timestamp()), "owned_by": "ktiree"}
    card |= {"type": "model", "display_name": service.name, "created_at": started.isoformat(), "lifecycle": "active"}
    card |= {"max_model_len": service.parts.engine.context}

    async def models(_: Request) -> Response:
        page = {"has_more": False, "first_id": service.name, "last_id": service.name}
        return json_response({"object": "list", "data": [card]} | page)

    async def model(request: Request) -> Response:
        if request.path_params["name"] != service.name:
            return RefusalError(404, f"the only model is {service.name}", code="model_not_found").response("")
        return json_response(card)

    async def health(_: Request) -> Response:
        has_failed = service.parts.engine.is_closed
        return json_response({"status": "failed"}, 503) if has_failed else json_response({"status": "ok"})

    async def metrics(_: Request) -> Response:
        report = prometheus_client.generate_latest(service.metrics.registry)
        return Response(report, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    posts = {path: partial(Exchange.generate, kind=kind) for path, kind in _APIS.items()}
    posts["/tokenize"] = partial(Exchange.answer, compute=_tokenize)
    posts["/v1/messages/count_tokens"] = partial(Exchange.answer, compute=_count_tokens)
    routes = [Route(path, Endpoint(service, respond), methods=["POST"]) for path, respond in posts.items()]
    routes += [Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
    routes += [Route("/health", health), Route("/metrics", metrics)]
    middleware = [Middleware(AccessControl, api_key, origins)]
    if origins:
        middleware.insert(0, Middleware(CORSMiddleware, list(origins), allow_methods=["*"], allow_headers=["*"]))
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_such_route})


def _tokenize(service: Service, data: bytes) -> Json:
    given = parsed(_Text, data)
    text = given.content if given.prompt is None else given.prompt
    tokens = _chat_tokens(service, ChatBody, data) if text is None else service.parts.text.encode_prompt(text)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.parts.engine.context}


def _count_tokens(service: Service, data: bytes) -> Json:
    return {"input_tokens": len(_chat_tokens(service, MessagesBody, data))}


def _chat_tokens(service: Service, kind: type[Body], data: bytes) -> list[int]:
    _, completion = service.translate(kind, data)
    return service.parts.text.encode_chat(Chat.with_settings(completion.prompts[0]["messages"], completion.settings))


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    response = RefusalError(error.status_code, f"there is no route {request.method} {path}").response(path)
    response.headers.update(error.headers or {})
    return response
