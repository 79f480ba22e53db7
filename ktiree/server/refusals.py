"""Error responses, in OpenAI's and Anthropic's formats."""

import json
from typing import Any

import pydantic
from starlette.responses import Response

from ktiree.errors import ArgumentError, CacheFullError, CheckpointError, ContextError, printable

Json = dict[str, Any]

_MAX_MESSAGE_LENGTH = 2000  # An error message may quote a large request.
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, code: str | None = None, parameter: str | None = None) -> None:
        self.status, self.code, self.parameter = status, code, parameter
        self.message = printable(message[:_MAX_MESSAGE_LENGTH])

    def for_openai(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.parameter, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(self.status)
        body = self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()
        return json_response(body, self.status, headers)


def api_error_for(error: Exception, *, has_started: bool) -> ApiError:
    """Maps an exception to an API error. A template or tokenizer that fails before generation blames the request."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, pydantic.ValidationError):
        deepest = max(error.errors(include_input=False, include_url=False), key=lambda each: len(each["loc"]))
        steps = [str(step) for step in deepest["loc"] if "[" not in str(step) and step != "str"]  # Skips union members.
        place = ".".join(steps)
        return ApiError(400, f"{place or 'the body'}: {deepest['msg']}", parameter=place or None)
    if isinstance(error, ContextError):  # Agents look for this code, and for these first words.
        return ApiError(400, f"prompt is too long: {error}", code="context_length_exceeded")
    if isinstance(error, ArgumentError) or (isinstance(error, CheckpointError) and not has_started):
        return ApiError(400, str(error))
    if isinstance(error, CacheFullError | MemoryError):
        return ApiError(503, str(error) or "the server is out of memory")
    return ApiError(500, str(error) or type(error).__name__)


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Returns JSON in ASCII, since a model can generate half of a surrogate pair, which UTF-8 cannot encode."""
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")
