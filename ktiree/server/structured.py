"""The request fields for structured output in OpenAI's API, vLLM and llama-server."""

import contextlib
import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ktiree.server.refusals import ApiError, Json

_ANY_OBJECT = {"type": "object"}


def _decoded(value: Any) -> Any:
    """Parses a schema that was sent as JSON text, which vLLM accepts too."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


_Schema = Annotated[Json, BeforeValidator(_decoded)]
_Choices = Annotated[list[str], Field(min_length=1, max_length=2**15, fail_fast=True)]


class _NamedSchema(BaseModel):
    definition: Json = Field(alias="schema")


class ResponseFormat(BaseModel):
    """A response format. Chat Completions wraps the schema in `json_schema`; Responses and llama-server do not."""

    type: str = "text"
    definition: Json | None = Field(None, alias="schema")
    json_schema: _NamedSchema | None = None

    def wanted_schema(self) -> Json | None:
        schema = self.json_schema.definition if self.json_schema else self.definition
        if self.type == "text" and schema is None:
            return None
        if self.type == "json_object":
            return schema or _ANY_OBJECT
        if self.type != "json_schema" or schema is None:
            raise ApiError(400, 'the format must be "text", "json_object", or "json_schema" with a schema')
        return schema


class _StructuredOutputs(BaseModel):
    model_config = ConfigDict(extra="allow")

    definition: _Schema | None = Field(None, alias="json")
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None


class StructuredFields(BaseModel):
    response_format: ResponseFormat | None = None
    json_schema: _Schema | None = None
    grammar: str | None = None
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    structured_outputs: _StructuredOutputs | None = None

    def structure(self, own_schema: Json | None = None) -> Json:
        """Returns the structured-output setting, if any, from these fields or from an API's `own_schema`."""
        nested = self.structured_outputs or _StructuredOutputs.model_validate({})
        if others := [f"structured_outputs.{name}" for name, value in (nested.model_extra or {}).items() if value]:
            raise ApiError(400, f"{others[0]} is not supported; use a grammar", parameter=others[0])
        formatted = self.response_format.wanted_schema() if self.response_format else None
        schemas = [own_schema, formatted, self.json_schema, self.guided_json, nested.definition]
        choices = [_any_of(each) for each in (self.guided_choice, nested.choice) if each]
        candidates: dict[str, list[Any]] = {
            "json_schema": [*schemas, _ANY_OBJECT if nested.json_object else None],
            "regex": [self.guided_regex, nested.regex, *choices],
            "grammar": [self.grammar, self.guided_grammar, nested.grammar],
        }
        given = [{name: each} for name, values in candidates.items() for each in values if each not in (None, "")]
        if any(each != given[0] for each in given):
            raise ApiError(400, "the request has several schemas, grammars, patterns or choices; give one")
        return given[0] if given else {}


def _any_of(choices: list[str]) -> str:
    """Returns a regex for exactly these texts. llguidance does not accept all of `re.escape`'s escapes."""
    return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", choice) for choice in choices)
