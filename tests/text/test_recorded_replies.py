"""Replies that other projects recorded, as the package canitoolcall has collected them, judged by its own checks."""

import json
import random

import pytest
from canitoolcall.checks import case_status, run_checks
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status
from replies import parse

from ktiree.text.reply_formats import FORMATS

# By how a model's name begins. Kimi-K3 and Llama 4 are families that ktiree does not load.
FORMAT_NAMES = {
    "DeepSeek-V3-": "deepseek-v3",
    "DeepSeek-V3.1": "deepseek-v3.1",
    "DeepSeek-V3.2": "deepseek-v3.2",
    "DeepSeek-V4-": "deepseek-v4",
    "DeepSeek-V4.1": "deepseek-v4.1",
    "gemma-4": "gemma-4",
    "GLM-4.5": "glm-4.5",
    "GLM": "glm-4.7",
    "gpt-oss": "gpt-oss",
    "Kimi-K2": "kimi-k2",
    "Kimi-K3": None,
    "Llama-3": "llama-3",
    "Llama-4": None,
    "Mistral-7B": "mixtral",
    **dict.fromkeys(["Magistral-Small-2506", "Mistral-Small-3.2", "Devstral"], "mistral"),
    **dict.fromkeys(["Magistral", "Ministral", "Mistral"], "magistral"),
    **dict.fromkeys(["Qwen3-Coder", "Qwen3."], "qwen3-coder"),
    "Qwen3-": "hermes",
}
# Each expects what does not parse to vanish. ktiree gives it back as text.
MISSES = {
    *(f"deepseek/{version}-truncated-second-parallel-call" for version in ("v32", "v4", "v41")),
    *(f"{family}/truncated-second-parallel-call" for family in ("gemma4", "qwen3-hermes")),
    *("gpt-oss/harmony-truncated-in-header", "mistral/v13think-stop-at-open-marker"),
    "qwen3-xml/q38-truncated-at-tool-call-open",
    "gpt-oss/llamacpp-builtin-python-recipient",  # A call of a tool that is no function.
    "kimi/k2i-vllm-noise-between-markers",
}
FAMILIES = load_families()


def format_name(case):
    return next(name for start, name in FORMAT_NAMES.items() if case.models[0].partition("/")[2].startswith(start))


CASES = [case for case in load_fixtures() if format_name(case)]


def result(case, pieces):
    reply_format = FORMATS[format_name(case)]
    (model,) = [each for each in FAMILIES[case.family].reference_models if each.repo == case.models[0]]
    prompt = (case.generation_prompt or model.default_generation_prompt).rstrip()
    is_reasoning = bool(reply_format.reasoning) and prompt.endswith(reply_format.reasoning.open)
    parsed = parse(reply_format, list(case.tools), pieces, is_reasoning, is_cut_short="truncated" in case.tags)
    calls = tuple(ParsedToolCall(call.name, json.dumps(call.arguments)) for call in parsed.tool_calls)
    return ParseResult(content=parsed.text, reasoning_content=parsed.reasoning, tool_calls=calls)


def observed(case):
    text, cuts = case.raw_output, {"token": list(case.raw_output)}
    for seed in range(1, 6):
        ends = sorted(random.Random(seed).choices(range(len(text) + 1), k=len(text) // seed**2 + 1))
        cuts[f"rand:{seed}:8"] = [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]
    return Observation(result(case, [text]), {name: result(case, pieces) for name, pieces in cuts.items()})


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_the_cases_pass_however_they_are_cut(family):
    failed = {}
    for case in (case for case in CASES if case.family == family):
        observation = observed(case)
        assert set(observation.streams.values()) == {observation.nonstream}, case.id
        checks = run_checks(case, FAMILIES[family], observation)
        if case_status(checks) not in (Status.PASS, Status.SOFT_PASS):
            failed[case.id] = [check.detail for check in checks if check.status is Status.FAIL][:1]
    assert failed.keys() == {name for name in MISSES if name.startswith(f"{family}/")}, failed
