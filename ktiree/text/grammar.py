"""Writes the grammar of a reply that must follow a JSON schema or call a tool, in llguidance's dialect of Lark."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ktiree.errors import ArgumentError
from ktiree.text.reply_formats import Calls, Json, Parameters, ReplyFormat
from ktiree.text.tools import Schema, Tool, types_of

MOST_SCHEMA_BYTES = 2**20
_ANY_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,2}/?"
_REGEX_ESCAPES = {"/": r"\/", "\n": r"\n", "\r": r"\r"}

ReasoningState = Literal["allowed", "begun", "over"]


class Demand(NamedTuple):
    """A reply follows the schema, the regular expression or the grammar, or it calls the tools.

    It has the choice if there are tools beside one of the others.
    """

    schema: Schema | None
    tools: Mapping[str, Tool]
    is_parallel: bool = True
    regex: str | None = None
    grammar: str | None = None  # In Lark.


def grammar_of(
    demand: Demand, reply_format: ReplyFormat | None, state: ReasoningState, special_tokens: Mapping[str, int]
) -> str:
    """Raw text has no format. `special_tokens` are those that llguidance matches by id alone."""
    if len(json.dumps([demand.schema, demand.regex, demand.grammar, list(demand.tools.values())])) > MOST_SCHEMA_BYTES:
        raise _too_large()
    writer, answers, thought = _Writer(special_tokens), [], ""
    if text := writer.text(demand):
        answers.append(f"{writer.literal(reply_format.before_text if reply_format else '')} {text}")
    if reply_format and demand.tools:
        answers.append(writer.calls(reply_format.calls, demand))
    if reply_format and (reasoning := reply_format.reasoning) and state != "over":
        thought = f"{writer.text_until(reasoning.close)} {writer.literal(reasoning.before_answer) or _SPACE}"
        if state == "allowed":
            thought = f"({writer.literal(reasoning.open)} {thought})?"
    return "\n".join([f"start: {thought} ({' | '.join(answers)})", *writer.rules])


@functools.cache
def _whitespace_options() -> dict[str, Any]:
    """Bounds the whitespace in JSON, since a model might otherwise write nothing else."""
    from importlib.metadata import version

    if tuple(map(int, version("llguidance").split(".")[:2])) < (1, 9):  # Version 0.7 repeats a pattern without a bound.
        return {"whitespace_flexible": False}
    return {"whitespace_pattern": r"[ \t\n\r]{1,40}"}


def _too_large() -> ArgumentError:
    return ArgumentError(f"the schemas to enforce are larger than the limit of {MOST_SCHEMA_BYTES >> 20} MiB")


class _Writer:
    """Methods give an expression, and keep the rules that it needs."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._special_tokens, self._size = special_tokens, 0

    def literal(self, text: str) -> str:
        ids = self._special_tokens
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else json.dumps(piece) for piece in self._pieces(text))

    def text(self, demand: Demand) -> str | None:
        """What a reply must be unless it calls a tool."""
        if demand.regex is not None:
            escaped = re.sub(r"\\.|[/\n\r]", lambda match: _REGEX_ESCAPES.get(match[0], match[0]), demand.regex)
            return self._rule(f"/(?:{escaped})/")
        if demand.grammar is not None:
            return self._rule(f"%lark {{\n{demand.grammar}\n}}")
        return None if demand.schema is None else self.json(demand.schema)

    def json(self, schema: Schema, *, is_strict: bool = True) -> str:
        options = _whitespace_options() | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self._rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def text_until(self, end: str, text: str = _ANY_TEXT) -> str:
        """Text that does not spell `end`, and then `end`."""
        first, *others = self._pieces(end)
        if not others and first not in self._special_tokens:
            return self._rule(f"{text} {json.dumps(end)}", "[lazy]")
        # The lexer never goes back, so what precedes the first special token must be one terminal with the text.
        lead = "" if first in self._special_tokens else first
        terminal = f"TEXT_{len(self.rules)}"
        unspelled = f"({text} & ~({_ANY_TEXT} {json.dumps(end.strip())} {_ANY_TEXT}))"
        self.rules.append(f"{terminal}: {unspelled} {json.dumps(lead) if lead else ''}")
        return f"{terminal} {self.literal(end.removeprefix(lead))}"

    def calls(self, calls: Calls, demand: Demand) -> str:
        head, tail, separator = calls.heads[0], calls.tails[0], calls.separator
        opening, closing = calls.section
        if calls.body is Json.CALLS:
            opening, head, separator, closing = f"{head}[", "", ", ", "]"
        alternatives = []
        for name, tool in demand.tools.items():
            before_id, _, after_id = head.replace("{name}", name).partition("{id}")
            own_head = self.literal(before_id) + (f" /[0-9]{{1,4}}/ {self.literal(after_id)}" if after_id else "")
            alternatives.append(f"{own_head} {self._body(calls, name, tool)} {self.literal(tail)}")
        call = self._rule(" | ".join(alternatives))
        more = f"({self.literal(separator)} {call})*" if demand.is_parallel and separator is not None else ""
        return f"{self.literal(opening)} {call} {more} {self.literal(closing)}"

    def _body(self, calls: Calls, name: str, tool: Tool) -> str:
        if isinstance(calls.body, Parameters):
            return self._parameters(calls.body, tool)
        # Without this, a model may go on inventing arguments.
        closed = {} if "$ref" in tool.parameters else {"additionalProperties": False}
        arguments = self.json({"type": "object", **closed, **tool.parameters}, is_strict=tool.is_strict)
        if calls.body is Json.ARGUMENTS:
            return arguments
        start = f'{{"name": {json.dumps(name)}, "{calls.arguments_key}": '
        return f"{self.literal(start)} {arguments} {self.literal('}')}"

    def _parameters(self, body: Parameters, tool: Tool) -> str:
        """In the schema's order. `first` is what may come if none has yet, and `rest` what may after one."""
        required = tool.resolved(tool.parameters).get("required")
        first = rest = '""'
        for key in reversed(list(tool.properties)):
            own = self._rule(self._parameter(body, tool, key))
            if isinstance(required, list) and key in required:
                first, rest = f"{own} {rest}", f"{self.literal(body.separator)} {own} {rest}"
            else:
                first, rest = f"{own} {rest} | {first}", f"({self.literal(body.separator)} {own})? {rest}"
            first, rest = self._rule(first), self._rule(rest)
        return first

    def _parameter(self, body: Parameters, tool: Tool, key: str) -> str:
        strings = [schema for schema in tool.alternatives(key) if "string" in types_of(schema)]
        before, after = body.string if strings else body.other
        start = self.literal(before.replace("{key}", key))
        if not strings:
            shared = {word: tool.parameters[word] for word in ("$defs", "definitions") if word in tool.parameters}
            own = tool.properties[key] if isinstance(tool.properties[key], Mapping) else {}
            return f"{start} {self.json({**own, **shared}, is_strict=tool.is_strict)} {self.literal(after)}"
        schema = strings[0]
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            return f"{start} ({' | '.join(self.literal(each + after) for each in values if isinstance(each, str))})"
        if tool.is_strict and (unmet := schema.keys() & {"pattern", "format"}):
            raise ArgumentError(f"this model writes {key!r} as bare text, in which a {min(unmet)} cannot be enforced")
        return f"{start} {self.text_until(after, _of_length(schema))}"

    def _pieces(self, text: str) -> list[str]:
        present = sorted((each for each in self._special_tokens if each in text), key=len, reverse=True)
        return [piece for piece in re.split(f"({'|'.join(map(re.escape, present)) or '(?!)'})", text) if piece]

    def _rule(self, expression: str, options: str = "") -> str:
        self._size += len(expression)
        if self._size > 16 * MOST_SCHEMA_BYTES:  # Each parameter of a tool may repeat its definitions.
            raise _too_large()
        self.rules.append(f"rule_{len(self.rules)}{options}: {expression}")
        return f"rule_{len(self.rules) - 1}"


def _of_length(schema: Schema) -> str:
    def bound(word: str, default: Any) -> Any:
        return schema[word] if isinstance(schema.get(word), int) else default

    return f"/(?s:.{{{bound('minLength', 0)},{bound('maxLength', '')}}})/"
