"""The syntax of each model family's reasoning and tool calls, shared by the parser and the grammar generator.

A spelling is a piece of that syntax, and may have the fields {name}, {key}, {id} and {type}. Of several spellings,
models write the first and the parser accepts any. Within a call, it also accepts any whitespace, or none, for a space.
"""

import enum
from dataclasses import dataclass, replace

ITEM = "item"  # The key of each of a list's items, in `Values.ELEMENTS`.


@dataclass(frozen=True)
class Reasoning:
    """The markers around a reply's reasoning."""

    open: str
    close: str
    before_answer: str = ""  # The text between `close` and the answer, if it is more than whitespace.
    recurs: bool = False  # Whether reasoning may start again after part of the answer.


class Json(enum.Enum):
    """What the JSON between a call's head and its tail holds."""

    ARGUMENTS = enum.auto()
    CALL = enum.auto()  # An object with the name and the arguments.
    CALLS = enum.auto()  # A list of such objects.


class Values(enum.Enum):
    """How a parameter's value is written."""

    TEXT = enum.auto()  # A string as it is, and anything else as JSON.
    LITERALS = enum.auto()  # As in Python.
    ELEMENTS = enum.auto()  # As `TEXT`, but the members of an object or a list are parameters in their turn.


@dataclass(frozen=True)
class Parameters:
    """Arguments that are written one by one, each between a prefix and a suffix."""

    string: tuple[str, str]  # Around a string, which is not escaped.
    other: tuple[str, str]  # Around the JSON of any other value. If equal to `string`, the tool's schema decides.
    separator: str = ""
    quote: str = ""  # If set, it encloses strings at any depth, and keys are bare.
    values: Values = Values.TEXT


@dataclass(frozen=True)
class Calls:
    """The syntax of tool calls. Each call is a head, a body and a tail."""

    heads: tuple[str, ...]  # An empty head lets a reply begin with bare JSON.
    body: Json | Parameters
    tails: tuple[str, ...] = ("",)
    section: tuple[str, str] = ("", "")  # The markers around all of a reply's calls.
    separator: str | None = ""  # Between two calls, or None if a reply can have only one.
    arguments_key: str = "arguments"  # The key of the arguments in `Json.CALL`.
    call_id: str | None = None  # The format of call ids that the template expects, with {name} and {index}.


@dataclass(frozen=True)
class ReplyFormat:
    """One model family's syntax for replies."""

    signs: tuple[str, ...]  # A chat template has this format if it contains all of these strings.
    calls: Calls
    reasoning: Reasoning | None = None
    before_text: str = ""  # The marker that begins the answer's text.
    dropped: tuple[str, ...] = ()  # Markers that only separate the parts, and that the parser drops.
    typed_header: tuple[str, str] | None = None  # The two ends of a dropped marker with a content type in between.
    efforts: tuple[str, ...] = ()  # The reasoning efforts that the models know, if their template accepts any word.
    thinking_switch: tuple[str, str, str] | None = None  # The template's variable, and its values for off and on.


def _alike(before: str, after: str, separator: str = "", values: Values = Values.TEXT) -> Parameters:
    return Parameters((before, after), (before, after), separator, values=values)


def _wide(spelling: str) -> str:
    """Replaces "|" and "~" with the Unicode bars and spaces of DeepSeek's markers."""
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


def _hunyuan(suffix: str, *signs: str) -> ReplyFormat:
    def tags(spelling: str) -> str:
        return spelling.replace(">", f"{suffix}>")

    parameters = _alike(tags("<arg_key>{key}</arg_key>\n<arg_value>"), tags("</arg_value>\n"))
    section = tags("<tool_calls>\n"), tags("\n</tool_calls>")
    calls = Calls((tags("<tool_call>{name}<tool_sep>\n"),), parameters, (tags("</tool_call>"),), section, "\n")
    reasoning, switch = Reasoning(tags("<think>"), tags("</think>")), ("reasoning_effort", "no_think", "high")
    return ReplyFormat(("<tool_sep", "<arg_key", *signs), calls, reasoning, thinking_switch=switch)


_THINK = Reasoning("<think>", "</think>")
_M3 = "]<]minimax[>["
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

# A template has the first format whose signs it contains. The last format is the fallback.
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
    "minimax-m3": ReplyFormat(
        (_M3,),
        Calls(
            (f'{_M3}<invoke name="{{name}}">',),
            _alike(f"{_M3}<{{key}}>", f"{_M3}</{{key}}>", values=Values.ELEMENTS),
            (f"{_M3}</invoke>",),
            (f"{_M3}<tool_call>\n", f"\n{_M3}</tool_call>"),
            "\n",
        ),
        Reasoning("<mm:think>", "</mm:think>"),
        dropped=("</mm:think>",),  # A reply without reasoning begins with it.
        thinking_switch=("thinking_mode", "disabled", "enabled"),
    ),
    "hy3": _hunyuan(":opensource", ":opensource"),
    "hy3-preview": _hunyuan(""),
    "lfm2": ReplyFormat(
        ("List of tools: ",),
        Calls(
            ("{name}(",),
            _alike("{key}=", "", ", ", Values.LITERALS),
            (")",),
            ("<|tool_call_start|>[", "]<|tool_call_end|>"),
            ", ",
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
