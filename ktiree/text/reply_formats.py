"""How each family spells its reasoning and its tool calls. One parser reads them all, and one grammar enforces them.

A spelling may have the fields {name}, {key}, {id} and {type}. Where several are given, models write the first and the
parser takes any. It also takes any whitespace, or none, for a space or a line break in a call.
"""

import enum
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Reasoning:
    """Attributes:
    before_answer: What must lead from `close` to the answer, if not just whitespace.
    recurs: It may begin again after some of the answer.
    """

    open: str
    close: str
    before_answer: str = ""
    recurs: bool = False


class Json(enum.Enum):
    """What the JSON between a call's head and its tail holds."""

    ARGUMENTS = enum.auto()
    CALL = enum.auto()  # An object with the name and the arguments.
    CALLS = enum.auto()  # A list of those.


@dataclass(frozen=True)
class Parameters:
    """Arguments that are spelled one by one, each as what goes before and after its value.

    Attributes:
        string: For a string, which is not escaped.
        other: For the JSON of any other value. Where it is the same, the tool's schema tells the two apart.
        quote: Stands around strings at any depth, and keys then need none.
    """

    string: tuple[str, str]
    other: tuple[str, str]
    separator: str = ""
    quote: str = ""


@dataclass(frozen=True)
class Calls:
    """Attributes:
    heads: An empty one lets a reply begin with bare JSON.
    section: What stands around all of a reply's calls.
    separator: What stands between two, or None if a reply has only one.
    arguments_key: Its name in `Json.CALL`.
    call_id: What the template expects of the ids in a chat, with the call's {name} and {index}.
    """

    heads: tuple[str, ...]
    body: Json | Parameters
    tails: tuple[str, ...] = ("",)
    section: tuple[str, str] = ("", "")
    separator: str | None = ""
    arguments_key: str = "arguments"
    call_id: str | None = None


@dataclass(frozen=True)
class ReplyFormat:
    """Attributes:
    signs: A chat template of this format has all of these.
    before_text: What the answer's text must begin with.
    dropped: Markers that only lead from one part to the next.
        typed_header: The two ends of another such marker, between which any content type may stand.
        efforts: The reasoning efforts that its models know, if their template passes on any word.
    """

    signs: tuple[str, ...]
    calls: Calls
    reasoning: Reasoning | None = None
    before_text: str = ""
    dropped: tuple[str, ...] = ()
    typed_header: tuple[str, str] | None = None
    efforts: tuple[str, ...] = ()


def _alike(before: str, after: str) -> Parameters:
    return Parameters((before, after), (before, after))


def _wide(spelling: str) -> str:
    """DeepSeek's markers have bars and spaces that only look like ASCII's."""
    return spelling.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "▁")


def _dsml(section: str, tag: str = "|DSML|") -> ReplyFormat:
    tag, invoke = _wide(tag), _wide(f'<{tag}invoke name="{{name}}"')
    string, other = (
        (f'<{tag}parameter name="{{key}}" string="{is_string}">', f"</{tag}parameter>\n")
        for is_string in ("true", "false")
    )
    around = f"<{tag}{section}>\n", f"\n</{tag}{section}>"
    calls = Calls((f"{invoke}>\n", invoke), Parameters(string, other), (f"</{tag}invoke>", "/>"), around, "\n")
    return ReplyFormat((_wide("|DSML|"), section), calls, _THINK)


def _deepseek(head: str, tail: str, *signs: str) -> ReplyFormat:
    heads, tails = (_wide(f"<|tool~call~begin|>{head}"),), (_wide(f"{tail}<|tool~call~end|>"),)
    section = _wide("<|tool~calls~begin|>"), _wide("<|tool~calls~end|>")
    return ReplyFormat((section[0], *signs), Calls(heads, Json.ARGUMENTS, tails, section), _THINK)


def _glm(space: str, *signs: str) -> ReplyFormat:
    parameters = _alike(f"<arg_key>{{key}}</arg_key>{space}<arg_value>", f"</arg_value>{space}")
    calls = Calls((f"<tool_call>{{name}}{space}",), parameters, ("</tool_call>",), separator=space)
    return ReplyFormat(("<arg_key>", *signs), calls, _THINK)


_THINK = Reasoning("<think>", "</think>")
_HARMONY_HEADS = tuple(
    f"{recipient}{{type}}<|message|>"
    for channel in ("commentary", "analysis")
    for recipient in (
        f"<|channel|>{channel} to=functions.{{name}}",
        f" to=functions.{{name}}<|channel|>{channel}",
        f"<|start|>assistant to=functions.{{name}}<|channel|>{channel}",
    )
)
_MISTRAL_HEADS = ("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]")
_MISTRAL = ReplyFormat(("[ARGS]",), Calls(_MISTRAL_HEADS, Json.ARGUMENTS, call_id="{index:09}"), _THINK)

# A template has the first format whose signs it shows. The last has none.
FORMATS = {
    "gpt-oss": ReplyFormat(
        ("<|channel|>",),
        Calls(_HARMONY_HEADS, Json.ARGUMENTS, ("", "<|call|>"), separator=None),
        Reasoning("<|channel|>analysis<|message|>", "<|end|>", before_answer="<|start|>assistant", recurs=True),
        before_text="<|channel|>final<|message|>",
        dropped=("<|start|>assistant", "<|end|>", "<|channel|>commentary<|message|>", "<|channel|>final<|message|>"),
        typed_header=("<|channel|>final", "<|message|>"),
        efforts=("low", "medium", "high"),
    ),
    "gemma-4": ReplyFormat(
        ("<|tool_call>",),
        Calls(
            ("<|tool_call>call:{name}{",),
            Parameters(('{key}:<|"|>', '<|"|>'), ("{key}:", ""), separator=",", quote='<|"|>'),
            ("}<tool_call|>",),
        ),
        Reasoning("<|channel>thought", "<channel|>"),
    ),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4.1": replace(_dsml("calls", "|DSML| "), signs=(_wide("|DSML|"), " invoke name=")),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v3": _deepseek("function<|tool~sep|>{name}\n```json\n", "\n```", "```json"),
    "deepseek-v3.1": _deepseek("{name}<|tool~sep|>", ""),
    "kimi-k2": ReplyFormat(
        ("<|tool_calls_section_begin|>",),
        Calls(
            tuple(
                f"<|tool_call_begin|>{each}{{name}}:{{id}}<|tool_call_argument_begin|>" for each in ("functions.", "")
            ),
            Json.ARGUMENTS,
            ("<|tool_call_end|>",),
            ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
            call_id="functions.{name}:{index}",
        ),
        _THINK,
    ),
    "minimax-m2": ReplyFormat(
        ("<minimax:tool_call>",),
        Calls(
            ('<invoke name="{name}">\n',),
            _alike('<parameter name="{key}">', "</parameter>\n"),
            ("</invoke>",),
            ("<minimax:tool_call>\n", "\n</minimax:tool_call>"),
            "\n",
        ),
        _THINK,
    ),
    "glm-4.7": _glm("", "</arg_key><arg_value>"),
    "glm-4.5": _glm("\n"),
    "qwen3-coder": ReplyFormat(
        ("<function=", "<parameter="),
        Calls(
            ("<tool_call>\n<function={name}>\n", "<function={name}>\n"),
            _alike("<parameter={key}>\n", "\n</parameter>\n"),
            ("</function>\n</tool_call>",),
            separator="\n",
        ),
        _THINK,
    ),
    "magistral": replace(_MISTRAL, signs=("[ARGS]", "[THINK]"), reasoning=Reasoning("[THINK]", "[/THINK]")),
    "mistral": _MISTRAL,
    "mixtral": ReplyFormat(("[TOOL_CALLS]",), Calls(("[TOOL_CALLS]",), Json.CALLS, call_id="{index:09}")),
    "granite-3": ReplyFormat(("<|tool_call|>",), Calls(("<|tool_call|>", "<tool_call>"), Json.CALLS), _THINK),
    "llama-3": ReplyFormat(
        ("<|start_header_id|>", "ipython"),
        Calls(("", "<|python_tag|>"), Json.CALL, separator=None, arguments_key="parameters"),
    ),
    "hermes": ReplyFormat((), Calls(("<tool_call>\n",), Json.CALL, ("\n</tool_call>",), separator="\n"), _THINK),
}


def format_of(template: str) -> ReplyFormat:
    return next(each for each in FORMATS.values() if all(sign in template for sign in each.signs))
