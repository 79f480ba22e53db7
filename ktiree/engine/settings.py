"""The keywords of `generate` and `chat`, and the job that they describe."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ktiree import arguments
from ktiree.engine.generation import Generation
from ktiree.engine.serving import DraftModel, Engine
from ktiree.engine.speculation import RULES, Drafter, PromptLookup, Speculation
from ktiree.errors import ArgumentError
from ktiree.ops.sampling import Sampler
from ktiree.runtime import arrays
from ktiree.text.codec import TextCodec

if TYPE_CHECKING:
    from ktiree.engine.model import Model

DEFAULT_MAX_TOKENS = 1024
_SAMPLING = (
    *("temperature", "top_k", "top_p", "seed", "min_tokens", "banned_tokens"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


class Settings(TypedDict, total=False):
    """docs/models.md explains each. None leaves one at its default."""

    max_tokens: int
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    banned_tokens: Collection[int] | None
    end_tokens: Collection[int] | None
    stop: str | Sequence[str] | None
    draft: "Literal['lookup'] | Model | None"
    draft_tokens: int | None
    accept: str | None
    accept_window: int | None


def generation_for(
    engine: Engine, text: TextCodec, prompt: list[int], settings: Mapping[str, Any], *, continues_text: bool
) -> Generation:
    """Checks everything, and computes nothing."""
    if unknown := [name for name in settings if name not in Settings.__annotations__]:
        raise ArgumentError(f"there is no setting {unknown[0]!r}; use one of: {', '.join(Settings.__annotations__)}")
    given = text.suggested_sampling | {name: value for name, value in settings.items() if value is not None}
    given.setdefault("temperature", 1.0 if given.keys() & {"top_k", "top_p"} else 0.0)
    decoder = engine.decoder
    vocabulary = decoder.architecture.vocabulary
    own_ends = [token for token in text.end_tokens if 0 <= token < vocabulary]
    ends = frozenset(arrays.token_ids("end_tokens", given.get("end_tokens", own_ends), vocabulary))
    sampling = {name: given[name] for name in _SAMPLING if name in given}
    (sampler := Sampler(runtime=decoder.execution, end_tokens=ends, **sampling)).prepare(vocabulary)
    limit = arguments.integer("max_tokens", given.get("max_tokens", DEFAULT_MAX_TOKENS), 0)
    reader = text.streaming_decoder(prompt if continues_text else (), _stop_strings(given.get("stop", ())))
    room = decoder.context - len(prompt) + 1
    return Generation(prompt, sampler, min(limit, room), ends, reader, _speculation(engine, text, given))


def _stop_strings(stop: Any) -> Sequence[str]:
    strings = [stop] if isinstance(stop, str) else stop
    if not (isinstance(strings, list | tuple) and all(isinstance(each, str) and each for each in strings)):
        raise ArgumentError(f"stop must be a string or a list of them, and none empty, not {stop!r}")
    return strings


def _speculation(engine: Engine, text: TextCodec, given: Mapping[str, Any]) -> Speculation | None:
    most = arguments.integer("draft_tokens", given.get("draft_tokens", 16), 1, 256)
    rule = arguments.choice("accept", given.get("accept", "exact"), RULES)
    window = arguments.integer("accept_window", given.get("accept_window", 0), 0, 256)
    if window and rule != "top_p":
        raise ArgumentError('accept_window needs accept="top_p"')
    if (draft := given.get("draft")) is None:
        return None
    if engine.decoder.sparse:
        raise ArgumentError("a draft cannot be checked with sparse attention; leave out draft or sparse_tokens")
    drafter: Drafter
    if isinstance(draft, str) and draft == "lookup":
        drafter = PromptLookup()
    elif not isinstance(other := getattr(draft, "_engine", None), Engine) or other is engine:
        raise ArgumentError(f'draft must be "lookup" or another loaded model, not {draft!r}')
    elif not text.shares_tokens_with(draft._text):
        raise ArgumentError("the draft model has another tokenizer; it needs the model's own")
    else:
        drafter = DraftModel(other, engine.decoder.architecture.vocabulary)
    return Speculation(drafter, most, rule, window)
