"""Builds a generation job from the keywords of `generate` and `chat`."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ktiree.engine.draft_model import DraftModel
from ktiree.engine.draft_policy import HeadRequest
from ktiree.engine.generation import Generation
from ktiree.engine.parts import ModelParts
from ktiree.engine.prompt_images import PlacedImage, PromptImages
from ktiree.engine.speculation import DRAFT_KINDS, RULES, Drafter, PromptLookup, Proposer, Speculation
from ktiree.errors import ArgumentError
from ktiree.ops.logprobs import MAX_TOP_LOGPROBS, token_logprobs
from ktiree.ops.sampling import Sampler, constrain
from ktiree.runtime import arrays
from ktiree.text.chats import Chat, plain_data
from ktiree.text.grammar import OutputSpec
from ktiree.text.guide import ReplyRules, guide_for
from ktiree.text.reply_parser import ReplyParser
from ktiree.text.tokenizer import require_text
from ktiree.text.tools import Tool
from ktiree.utils import arguments
from ktiree.utils.files import content_hash

DEFAULT_MAX_TOKENS = 1024
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "min_tokens", "banned_tokens", "logit_bias"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


class Prompt(NamedTuple):
    """A tokenized request."""

    tokens: list[int]
    chat: Chat | None
    settings: dict[str, Any]  # Not validated yet. A draft model appears as its `ModelParts`.
    turn_ends: tuple[int, ...] = ()  # As in `Request`. Only a model with snapshots needs them.
    images: Sequence[PlacedImage] = ()


def generation_for(model: ModelParts, request: Prompt, *, streams: bool, scores_prompt: bool = False) -> Generation:
    """Validates the settings, and returns a job that has not started yet."""
    prompt, chat, settings, turn_ends, images = request
    text, vocabulary = model.text, model.runner.model.vocab_size
    given = text.default_sampling | {name: value for name, value in settings.items() if value is not None}
    given.setdefault("temperature", 1.0 if given.keys() & {"top_k", "top_p", "min_p"} else 0.0)
    own_ends = [token for token in text.end_tokens if 0 <= token < vocabulary]
    ends = frozenset(arrays.token_ids("end_tokens", given.get("end_tokens", own_ends), vocabulary))
    tools = chat.tools_by_name() if chat else {}
    guide = guide_for(text, vocabulary, prompt if chat else None, _rules(given, tools, chat))
    if guide and guide.constrains_whole_reply:
        ends |= set(own_ends)  # The grammar knows only the model's own end tokens.
    if guide:
        given.pop("accept_window", None)  # Looking ahead would apply an earlier position's grammar mask.
    sampling = {name: given[name] for name in _SAMPLING if name in given}
    sampler = Sampler(runtime=model.runner.execution, end_tokens=ends, prompt=prompt, **sampling)
    sampler.prepare(vocabulary)
    if guide:
        constrain(sampler, guide)
    limit = arguments.integer("max_tokens", given.get("max_tokens", DEFAULT_MAX_TOKENS), 0)
    reader = text.streaming_decoder(() if chat and not chat.continues else prompt, _stop_strings(given.get("stop", ())))
    room = model.engine.context - len(prompt) + 1
    scope = _cache_scope(given.get("cache_salt"))
    scorer = parser = None
    if "logprobs" in given:
        alternatives = arguments.integer("logprobs", given["logprobs"], 0, MAX_TOP_LOGPROBS)
        scorer = functools.partial(token_logprobs, model.runner.execution, alternatives=alternatives)
    if chat:
        parser = ReplyParser(
            text.reply_format,
            {name: tools[name] for name in given.get("allowed_tools", tools)},
            is_reasoning=text.reasoning_after(prompt) == "begun",
            is_parallel=bool(given.get("parallel_tool_calls", True)),
        )
    job = Generation(
        prompt,
        sampler,
        min(limit, room),
        ends,
        reader,
        _speculation(model, given, scope, ends),
        streams=streams,
        guide=guide,
        scorer=scorer,
        scores_prompt=scores_prompt,
        parser=parser,
        scope=scope,
    )
    job.turn_ends = turn_ends
    if images and (tower := model.chats.tower):
        job.images = PromptImages(images, tower)
    return job


def _rules(given: Mapping[str, Any], tools: dict[str, Tool], chat: Chat | None) -> ReplyRules:
    if (budget := given.get("reasoning_budget")) is not None:
        budget = arguments.integer("reasoning_budget", budget, 0)
    allowed = given.get("allowed_tools", list(tools))
    if not (isinstance(allowed, list | tuple) and all(isinstance(name, str) and name in tools for name in allowed)):
        raise ArgumentError(f"allowed_tools must be a list of the names of tools, not {allowed!r}")
    callable_tools = {name: tools[name] for name in allowed}
    if (demand := _demand(given, callable_tools)) and chat and chat.continues:
        raise ArgumentError("a continued message cannot be constrained to a schema or to a tool call")
    calls = OutputSpec(None, callable_tools, bool(given.get("parallel_tool_calls", True)))
    return ReplyRules(demand, calls if callable_tools and not demand else None, budget)


def _demand(given: Mapping[str, Any], tools: dict[str, Tool]) -> OutputSpec | None:
    """Returns the constraint on the whole reply (a schema, regex, grammar or tool call), if there is one."""
    schema, choice = plain_data("json_schema", given.get("json_schema")), given.get("tool_choice", "auto")
    is_parallel = bool(given.get("parallel_tool_calls", True))
    if not isinstance(schema, dict | None):
        raise ArgumentError(f"json_schema must be a JSON schema as a dict, not a {type(schema).__name__}")
    regex, grammar = (_text(name, given.get(name)) for name in ("regex", "grammar"))
    if len(forms := [name for name in ("json_schema", "regex", "grammar") if name in given]) > 1:
        raise ArgumentError(f"a reply cannot follow both {forms[0]} and {forms[1]}; give one of them")
    if choice in ("auto", "none"):
        return OutputSpec(schema, tools, is_parallel, regex, grammar) if forms else None
    if choice == "required" and tools:
        return OutputSpec(None, tools, is_parallel)
    if not tools:
        raise ArgumentError(f"tool_choice is {choice!r}, but there are no tools")
    if not isinstance(choice, str) or choice not in tools:
        raise ArgumentError(f'tool_choice must be "auto", "none", "required" or the name of a tool, not {choice!r}')
    return OutputSpec(None, {choice: tools[choice]}, is_parallel=False)


def _text(name: str, value: object) -> str | None:
    if not isinstance(value, str | None):
        raise ArgumentError(f"{name} must be a string, not a {type(value).__name__}")
    require_text(value or "")
    return value


def _cache_scope(salt: object) -> str:
    """Hashes the salt, so that a long one takes no room and a secret one is not kept."""
    return "" if (text := _text("cache_salt", salt)) is None else content_hash(text)


def _stop_strings(stop: Any) -> Sequence[str]:
    strings = [stop] if isinstance(stop, str) else stop
    if not (isinstance(strings, list | tuple) and all(isinstance(each, str) and each for each in strings)):
        raise ArgumentError(f"stop must be a string or a list of them, and none empty, not {stop!r}")
    return strings


def _speculation(model: ModelParts, given: Mapping[str, Any], scope: str, ends: frozenset[int]) -> Speculation | None:
    max_length = arguments.integer("draft_tokens", given.get("draft_tokens", 16), 1, 256)
    rule = arguments.choice("accept", given.get("accept", "exact"), RULES)
    window = arguments.integer("accept_window", given.get("accept_window", 0), 0, 256)
    if window and rule != "top_p":
        raise ArgumentError('accept_window needs accept="top_p"')
    draft = given.get("draft", "mtp" if model.runner.draft_head else "off")
    if not ((isinstance(draft, str) and draft in DRAFT_KINDS) or isinstance(draft, ModelParts)) or draft is model:
        found, kinds = "the model itself" if draft is model else repr(draft), ", ".join(map(json.dumps, DRAFT_KINDS))
        raise ArgumentError(f"draft must be {kinds} or another loaded model, not {found}")
    if draft == "off":
        return None
    if model.runner.sparse:
        raise ArgumentError("drafts do not work with sparse attention; leave out draft or sparse_tokens")
    if isinstance(draft, ModelParts):
        return Speculation(Proposer(_draft_model(model, draft, scope), max_length), None, rule, window)
    if "mtp" in draft and not model.runner.draft_head:
        raise ArgumentError(f"draft={draft!r} needs a draft head, and this model was loaded without one")
    head = HeadRequest(model.runner.model.vocab_size, max_length, ends) if "mtp" in draft else None
    return Speculation(Proposer(PromptLookup(), max_length) if "lookup" in draft else None, head, rule, window)


def _draft_model(model: ModelParts, draft: ModelParts, scope: str) -> Drafter:
    if draft.engine.is_closed:
        raise ArgumentError("the draft model is closed")
    if not model.text.shares_tokens_with(draft.text):
        raise ArgumentError("the draft model has another tokenizer; it needs the model's own")
    return DraftModel(draft.engine, scope)
