"""From the keywords of `generate` and `chat` to the job that they describe."""

from collections.abc import Mapping, Sequence
from typing import Any

from ktiree import arguments
from ktiree.engine.draft_model import DraftModel
from ktiree.engine.generation import Generation
from ktiree.engine.parts import ModelParts
from ktiree.engine.speculation import RULES, Drafter, PromptLookup, Speculation
from ktiree.errors import ArgumentError
from ktiree.ops.sampling import Sampler
from ktiree.runtime import arrays

DEFAULT_MAX_TOKENS = 1024
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "min_tokens", "banned_tokens"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


def generation_for(
    model: ModelParts, prompt: list[int], settings: Mapping[str, Any], *, continues_text: bool, streams: bool
) -> Generation:
    """Checks the settings' values, and computes nothing. A draft model is given by its parts."""
    text, vocabulary = model.text, model.runner.model.vocabulary
    given = text.suggested_sampling | {name: value for name, value in settings.items() if value is not None}
    given.setdefault("temperature", 1.0 if given.keys() & {"top_k", "top_p", "min_p"} else 0.0)
    own_ends = [token for token in text.end_tokens if 0 <= token < vocabulary]
    ends = frozenset(arrays.token_ids("end_tokens", given.get("end_tokens", own_ends), vocabulary))
    sampling = {name: given[name] for name in _SAMPLING if name in given}
    sampler = Sampler(runtime=model.runner.execution, end_tokens=ends, **sampling)
    sampler.prepare(vocabulary)
    limit = arguments.integer("max_tokens", given.get("max_tokens", DEFAULT_MAX_TOKENS), 0)
    reader = text.streaming_decoder(prompt if continues_text else (), _stop_strings(given.get("stop", ())))
    room = model.engine.context - len(prompt) + 1
    return Generation(prompt, sampler, min(limit, room), ends, reader, _speculation(model, given), streams=streams)


def _stop_strings(stop: Any) -> Sequence[str]:
    strings = [stop] if isinstance(stop, str) else stop
    if not (isinstance(strings, list | tuple) and all(isinstance(each, str) and each for each in strings)):
        raise ArgumentError(f"stop must be a string or a list of them, and none empty, not {stop!r}")
    return strings


def _speculation(model: ModelParts, given: Mapping[str, Any]) -> Speculation | None:
    most = arguments.integer("draft_tokens", given.get("draft_tokens", 16), 1, 256)
    rule = arguments.choice("accept", given.get("accept", "exact"), RULES)
    window = arguments.integer("accept_window", given.get("accept_window", 0), 0, 256)
    if window and rule != "top_p":
        raise ArgumentError('accept_window needs accept="top_p"')
    if (draft := given.get("draft")) is None:
        return None
    if model.runner.sparse:
        raise ArgumentError("a draft cannot be checked with sparse attention; leave out draft or sparse_tokens")
    drafter: Drafter
    if isinstance(draft, str) and draft == "lookup":
        drafter = PromptLookup()
    elif not isinstance(draft, ModelParts) or draft is model:
        found = "the model itself" if draft is model else repr(draft)
        raise ArgumentError(f'draft must be "lookup" or another loaded model, not {found}')
    elif draft.engine.is_closed:
        raise ArgumentError("the draft model is closed")
    elif not model.text.shares_tokens_with(draft.text):
        raise ArgumentError("the draft model has another tokenizer; it needs the model's own")
    else:
        drafter = DraftModel(draft.engine, model.runner.model.vocabulary)
    return Speculation(drafter, most, rule, window)
