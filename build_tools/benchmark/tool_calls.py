"""Measures how many of Granite's tool calls are valid under `tool_choice="auto"`, and what constraining them costs."""

import functools
import time
from typing import Any

import jsonschema

import ktiree
from build_tools.benchmark.interleaving import Results, interleaved
from build_tools.benchmark.models import GRANITE
from ktiree.engine.model import parts_of
from ktiree.text.call_reader import openers
from ktiree.text.reply_parser import ReplyParser
from ktiree.text.tools import tools_by_name

_CALLS, _FREE_TOKENS = 100, 128
_TEXT = {"type": "string"}
_STEP = {"type": "object", "properties": {"title": _TEXT, "done": {"type": "boolean"}}, "required": ["title", "done"]}
_PARAMETERS: dict[str, dict[str, Any]] = {
    "get_weather": {"city": _TEXT, "unit": {"enum": ["celsius", "fahrenheit"]}},
    "read_file": {"path": _TEXT, "max_lines": {"type": "integer", "minimum": 1}},
    "write_file": {"path": _TEXT, "content": _TEXT},
    "save_plan": {"steps": {"type": "array", "items": _STEP}},
}
_SCHEMAS = {
    name: {"type": "object", "properties": own, "required": list(own), "additionalProperties": False}
    for name, own in _PARAMETERS.items()
}
_TOOLS = [{"name": name, "description": name.replace("_", " "), "parameters": each} for name, each in _SCHEMAS.items()]
_TASKS = (
    "What is the weather in Boston?",
    "Show me the first lines of setup.py.",
    'Write a file hello.py that prints "Hello".',
    "Save a plan of two steps for making tea.",
)


def tool_calls(runtime: ktiree.Runtime, rounds: int) -> Results:
    with ktiree.load(GRANITE, weights="int4", runtime=runtime) as model:
        validity = {
            "calls under auto": _validity(model, is_held=True),
            "calls left free": _validity(model, is_held=False),
        }
        return validity | {"free text beside tools": _cost(model, rounds)}


def _validity(model: ktiree.Model, *, is_held: bool) -> dict[str, float]:
    """Samples replies at a temperature of 1 until `_CALLS` have begun a tool call, and counts the valid ones."""
    markers, outcomes, seed = openers(parts_of(model).text.reply_format.calls), list[bool](), 0
    while len(outcomes) < _CALLS:
        chats = [[{"role": "user", "content": task}] for task in _TASKS * 5]
        requests = [
            ({"messages": chat, "tools": _TOOLS} if is_held else {"prompt": model.tokenize(chat, tools=_TOOLS)})
            | {"seed": seed + number}
            for number, chat in enumerate(chats)
        ]
        seed += len(requests)
        for reply in model.generate(requests, temperature=1, max_tokens=512, details=True):
            text = model.detokenize(reply.token_ids)
            if any(marker in text for marker in markers):
                outcomes.append(_is_valid(model, text, markers))
    return {"replies": seed, "begun": _CALLS, "valid": sum(outcomes[:_CALLS])}


def _is_valid(model: ktiree.Model, text: str, markers: list[str]) -> bool:
    parser = ReplyParser(parts_of(model).text.reply_format, tools_by_name(_TOOLS), is_reasoning=False)
    parsed = parser.finish(text)
    validators = {name: jsonschema.Draft202012Validator(schema) for name, schema in _SCHEMAS.items()}
    are_valid = [
        call.name in validators and validators[call.name].is_valid(call.arguments) for call in parsed.tool_calls
    ]
    return bool(are_valid) and all(are_valid) and not any(marker in parsed.text for marker in markers)


def _cost(model: ktiree.Model, rounds: int) -> dict[str, float]:
    """Compares the speed of a chat with tools and of the same tokens as a raw prompt, which is not parsed for calls."""
    chat = [{"role": "user", "content": "Tell a long story about a fox. Call no tool."}]
    vocabulary = range(parts_of(model).runner.model.vocab_size)
    settings: dict[str, Any] = {"max_tokens": _FREE_TOKENS, "min_tokens": _FREE_TOKENS, "temperature": 0}
    # Without "<", no tool call can begin.
    settings["banned_tokens"] = [token for token in vocabulary if "<" in model.detokenize([token])]

    def rate(request: dict[str, Any]) -> float:
        start = time.perf_counter()
        model.generate([request], **settings)
        return _FREE_TOKENS / (time.perf_counter() - start)

    kinds: dict[str, dict[str, Any]] = {
        "raw tokens/s": {"prompt": model.tokenize(chat, tools=_TOOLS)},
        "watched tokens/s": {"messages": chat, "tools": _TOOLS},
    }
    contenders = {name: functools.partial(rate, request) for name, request in kinds.items()}
    interleaved(contenders, 1)
    figures = interleaved(contenders, 4 * rounds)
    return figures | {"share": figures["watched tokens/s"] / figures["raw tokens/s"]}
