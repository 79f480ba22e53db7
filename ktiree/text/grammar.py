"""Generates the grammar for structured output and tool calls, in llguidance's dialect of Lark."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from ktiree.errors import ArgumentError
from ktiree.text.reply_formats import ITEM, Calls, Json, Parameters, ReplyFormat, Values
from ktiree.text.tools import Schema, Tool, Variant, types_of

MAX_SCHEMA_BYTES = 2**20
_ANY_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,2}/?"
_JSON_SPACE = r"/[ \t\n]{1,40}/?"
_CONTENT_TYPES = (" <|constrain|>json", " json", " code", "<|constrain|>json")  # In gpt-oss's Harmony format.
_MAX_UNORDERED = 4  # Up to so many parameters may come in any order, which takes a rule for each subset.
_MAX_ELEMENT_DEPTH = 4  # Deeper values are written as JSON, which ends the recursion of a schema.
# All that nested elements can enforce. A strict schema with other keywords is written as JSON.
_OF_ELEMENTS = {"type", "title", "description", "default", "items", "minItems", "maxItems", "properties", "required"}
_OF_ELEMENTS |= {"additionalProperties"}
_REGEX_ESCAPES = {"/": r"\/", "\n": r"\n", "\r": r"\r"}

ReasoningState = Literal["allowed", "begun", "over"]


class OutputSpec(NamedTuple):
    """The form that a reply must have: a schema, regex or grammar, or tool calls. Given both, it may choose."""

    schema: Schema | None
    tools: Mapping[str, Tool]
    is_parallel: bool = True
    regex: str | None = None
    grammar: str | None = None  # In Lark.


def grammar_of(
    spec: OutputSpec, reply_format: ReplyFormat | None, state: ReasoningState, special_tokens: Mapping[str, int]
) -> str:
    """Returns a whole reply's grammar. Raw text has no format. llguidance matches `special_tokens` only by id."""
    _require_small(spec)
    writer, answers, thought = _Writer(special_tokens), [], ""
    if text := writer.text(spec):
        answers.append(f"{writer.literal(reply_format.before_text if reply_format else '')} {text}")
    if reply_format and spec.tools:
        answers.append(writer.calls(reply_format.calls, spec, reply_format.calls.heads[:1]))
    if reply_format and (reasoning := reply_format.reasoning) and state != "over":
        thought = f"{writer.text_until(reasoning.close)} {writer.literal(reasoning.before_answer) or _SPACE}"
        if state == "allowed":
            thought = f"({writer.literal(reasoning.open)} {thought})?"
    return "\n".join([f"start: {thought} ({' | '.join(answers)})", *writer.rules])


@functools.cache
def _whitespace_options() -> dict[str, Any]:
    """Returns options that bound the whitespace in JSON, since a model might otherwise generate nothing else."""
    from importlib.metadata import version

    if tuple(map(int, version("llguidance").split(".")[:2])) < (1, 9):  # Version 0.7 repeats a pattern without a bound.
        return {"whitespace_flexible": False}
    return {"whitespace_pattern": r"[ \t\n\r]{1,40}"}


def grammar_of_calls(spec: OutputSpec, calls: Calls, special_tokens: Mapping[str, int]) -> str:
    """Returns the grammar for a call that a model begins of its own accord, from any of its opening markers on.

    It covers one call, or all within one section, and leaves what follows free.
    """
    _require_small(spec)
    is_grouped = bool(calls.section[0]) or calls.body is Json.CALLS
    writer, spec = _Writer(special_tokens), spec._replace(is_parallel=spec.is_parallel and is_grouped)
    return "\n".join([f"start: {writer.calls(calls, spec, tuple(filter(None, calls.heads)))}", *writer.rules])


def split_at_special_tokens(text: str, special_tokens: Mapping[str, int]) -> list[str]:
    present = sorted((each for each in special_tokens if each in text), key=len, reverse=True)
    return [piece for piece in re.split(f"({'|'.join(map(re.escape, present)) or '(?!)'})", text) if piece]


def _require_small(spec: OutputSpec) -> None:
    parts = spec.schema, spec.regex, spec.grammar, [tool.parameters for tool in spec.tools.values()]
    if len(json.dumps(parts)) > MAX_SCHEMA_BYTES:
        raise _too_large()


def _too_large() -> ArgumentError:
    return ArgumentError(f"the schemas to enforce are larger than the limit of {MAX_SCHEMA_BYTES >> 20} MiB")


class _Writer:
    """Builds a grammar. Each method returns a Lark expression, and adds the rules that it needs to `rules`."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._special_tokens, self._size = special_tokens, 0

    def literal(self, text: str) -> str:
        ids = self._special_tokens
        return " ".join(
            f"<[{ids[piece]}]>" if piece in ids else json.dumps(piece) for piece in split_at_special_tokens(text, ids)
        )

    def text(self, spec: OutputSpec) -> str | None:
        """Returns the expression for a reply that calls no tool, or None if it must call one."""
        if spec.regex is not None:
            escaped = re.sub(r"\\.|[/\n\r]", lambda match: _REGEX_ESCAPES.get(match[0], match[0]), spec.regex)
            return self._rule(f"/(?:{escaped})/")
        if spec.grammar is not None:
            return self._rule(f"%lark {{\n{spec.grammar}\n}}")
        return None if spec.schema is None else self.json(spec.schema)

    def json(self, schema: Schema, *, is_strict: bool = True) -> str:
        options = _whitespace_options() | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self._rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def text_until(self, end: str, text: str = _ANY_TEXT) -> str:
        """Returns the expression for text that does not contain `end`, followed by `end`."""
        first, *others = split_at_special_tokens(end, self._special_tokens)
        if not others and first not in self._special_tokens:
            return self._rule(f"{text} {json.dumps(end)}", "[lazy]")
        # The lexer never goes back, so what precedes the first special token must be one terminal with the text.
        lead = "" if first in self._special_tokens else first
        terminal = f"TEXT_{len(self.rules)}"
        unspelled = f"({text} & ~({_ANY_TEXT} {json.dumps(end.strip())} {_ANY_TEXT}))"
        self.rules.append(f"{terminal}: {unspelled} {json.dumps(lead) if lead else ''}")
        return f"{terminal} {self.literal(end.removeprefix(lead))}"

    def calls(self, calls: Calls, spec: OutputSpec, heads: tuple[str, ...]) -> str:
        """Returns the expression for a reply's tool calls, each of which begins with one of `heads`."""
        opening, closing = map(self.literal, calls.section)
        separator = calls.separator and self.literal(calls.separator)
        if calls.body is Json.CALLS:
            opening = f'({" | ".join(map(self.literal, heads))}) {_SPACE} "[" {_JSON_SPACE}'
            heads, separator, closing = ("",), f'"," {_JSON_SPACE}', f'{_JSON_SPACE} "]"'
        alternatives = []
        for name, tool in spec.tools.items():
            head = " | ".join(self._head(each, name) for each in heads)
            alternatives.append(f"{f'({head})' if head else ''} {self._body(calls, name, tool)}")
        call = self._rule(f"({' | '.join(alternatives)}) {self.literal(calls.tails[0])}")
        more = f"({separator} {call})*" if spec.is_parallel and separator is not None else ""
        return f"{opening} {call} {more} {closing}"

    def _head(self, spelling: str, name: str) -> str:
        fields = {"{id}": "/[0-9a-zA-Z]{1,9}/", "{type}": f"({' | '.join(map(self.literal, _CONTENT_TYPES))})?"}
        pieces = re.split(r"({id}|{type})", spelling)
        return " ".join(fields.get(piece) or self.literal(piece.replace("{name}", name)) for piece in pieces).strip()

    def _body(self, calls: Calls, name: str, tool: Tool) -> str:
        if isinstance(calls.body, Parameters):
            return self._parameters(calls.body, tool)
        if calls.body is Json.ARGUMENTS:
            return self._object(tool)
        start = self.literal(f'"name": {json.dumps(name)},')
        arguments = f"{self.literal(json.dumps(calls.arguments_key) + ': ')} {self._object(tool)}"
        return f'"{{" {_JSON_SPACE} {start} {_JSON_SPACE} {arguments} {_JSON_SPACE} "}}"'

    def _object(self, tool: Tool) -> str:
        """Returns the expression for JSON arguments. llguidance's fixed key order would block late optional keys."""
        if tool.takes_any_key:
            return self.json({"type": "object", **tool.parameters}, is_strict=tool.is_strict)
        if tool.is_strict:
            closed = {"additionalProperties": False} if "properties" in tool.parameters or not tool.parameters else {}
            return self.json({"type": "object", **closed, **tool.parameters})

        def member(key: str, schema: object) -> str:
            start = self.literal(json.dumps(key, ensure_ascii=False) + ":")
            return f'{start} " "? {self.json(tool.standalone(schema), is_strict=False)}'

        members = " | ".join(self._members(variant, member, f'"," {_JSON_SPACE}') for variant in tool.variants)
        return f'"{{" {_JSON_SPACE} ({members}) {_JSON_SPACE} "}}"'

    def _parameters(self, body: Parameters, tool: Tool, depth: int = 0) -> str:
        member, separator = functools.partial(self._parameter, body, tool, depth), self.literal(body.separator)
        other = self._rule(member(None, {})) if tool.takes_any_key else None
        return f"({' | '.join(self._members(variant, member, separator, other) for variant in tool.variants)})"

    def _members(
        self, variant: Variant, member: Callable[[str, object], str], separator: str, other: str | None = None
    ) -> str:
        """Returns the expression for the parameters, in any order. Many required ones follow the schema's order."""
        keys = list(dict.fromkeys([*variant.properties, *variant.required]))
        rules = {key: self._rule(member(key, variant.properties.get(key, {}))) for key in keys}
        tracked = [key for key in keys if key in variant.required or len(keys) <= _MAX_UNORDERED]
        is_ordered = len(tracked) > _MAX_UNORDERED
        repeatable = " | ".join([*(rules[key] for key in keys if key not in tracked), *filter(None, [other])])
        repeatable = repeatable and self._rule(repeatable)

        def choices(missing: tuple[str, ...], before: str) -> list[str]:
            found = [
                f"{before} {rules[key]} {rests[tuple(each for each in missing if each != key)]}"
                for key in (missing[:1] if is_ordered else missing)
            ]
            return found if set(missing) & set(variant.required) else [*found, '""']

        # For each set of parameters that are still missing, what may follow a parameter. Smaller sets come first.
        rests: dict[tuple[str, ...], str] = {}
        repeats = f"({separator} {repeatable})*" if repeatable else ""
        for size in range(len(tracked) + 1):
            last_keys = tuple(tracked[len(tracked) - size :])
            for missing in [last_keys] if is_ordered else itertools.combinations(tracked, size):
                rests[missing] = self._rule(f"{repeats} ({' | '.join(choices(missing, separator))})")
        first = [f"{repeatable} {rests[tuple(tracked)]}"] if repeatable else []
        return self._rule(" | ".join([*choices(tuple(tracked), ""), *first]))

    def _parameter(self, body: Parameters, tool: Tool, depth: int, key: str | None, schema: object) -> str:
        """Returns the expression for one parameter between its tags. A `key` of None matches any key."""

        def tag(spelling: str) -> str:
            before, field, after = spelling.partition("{key}")
            if field and key is None:
                return f"{self.literal(before)} /[A-Za-z0-9_.-]+/ {self.literal(after)}"
            return self.literal(spelling.replace("{key}", key or ""))

        alternatives, forms = tool.alternatives(schema), []
        is_bare = body.values is not Values.LITERALS
        strings = [each for each in alternatives if is_bare and "string" in (types_of(each) or {"string"})]
        end, field, rest = body.string[1].partition("{key}")
        forms += [
            f"{tag(body.string[0])} {self._bare_string(tool, key, each, end)} {tag(field + rest)}" for each in strings
        ]
        is_any_text = body.string == body.other and any(not {"const", "enum"} & each.keys() for each in strings)
        values = []
        if body.values is Values.ELEMENTS and depth < _MAX_ELEMENT_DEPTH:
            values += [form for each in alternatives for form in self._elements(body, tool, depth + 1, each)]
        if not is_any_text and (not strings or any(types_of(each) != {"string"} for each in alternatives)):
            values.append(self.json(tool.standalone(schema), is_strict=tool.is_strict))
        return " | ".join([*forms, *(f"{tag(body.other[0])} {each} {tag(body.other[1])}" for each in values)])

    def _elements(self, body: Parameters, tool: Tool, depth: int, schema: Schema) -> list[str]:
        """Returns the expressions for a value as nested elements: as a list, as an object, or both."""
        types, forms = types_of(schema) or {"array", "object"}, list[str]()
        if {"const", "enum"} & schema.keys() or (tool.is_strict and schema.keys() - _OF_ELEMENTS):
            return forms
        if "array" in types:
            item = self._rule(self._parameter(body, tool, depth, ITEM, schema.get("items")))
            forms.append(item + _repeats(schema, "minItems", "maxItems"))
        if "object" in types:
            members = Tool({"type": "object", **tool.standalone(schema)}, tool.is_strict)
            forms.append(self._parameters(body, members, depth))
        return forms

    def _bare_string(self, tool: Tool, key: str | None, schema: Schema, end: str) -> str:
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            return f"({' | '.join(self.literal(each + end) for each in values if isinstance(each, str))})"
        if tool.is_strict and (unmet := schema.keys() & {"pattern", "format"}):
            raise ArgumentError(f"this model writes {key!r} as bare text, in which a {min(unmet)} cannot be enforced")
        return self.text_until(end, f"/(?s:.{_repeats(schema, 'minLength', 'maxLength')})/")

    def _rule(self, expression: str, options: str = "") -> str:
        self._size += len(expression)
        if self._size > 16 * MAX_SCHEMA_BYTES:  # Each parameter of a tool may repeat its definitions.
            raise _too_large()
        self.rules.append(f"rule_{len(self.rules)}{options}: {expression}")
        return f"rule_{len(self.rules) - 1}"


def _repeats(schema: Schema, fewest: str, most: str) -> str:
    """Returns the quantifier for the bounds that a schema has under these keywords."""
    low = schema[fewest] if isinstance(schema.get(fewest), int) else 0
    high = schema[most] if isinstance(schema.get(most), int) else ""
    return f"{{{low},{high}}}"
