"""The process that renders chat templates and tries grammars. It is run by its path, and imports nothing of ktiree.

Jinja's sandbox keeps a template from files and objects, but not from spinning or filling memory within one call into
C. Only a process can be limited in those. Requests and replies are lines of JSON.
"""

import datetime
import functools
import json
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import SandboxedEnvironment

_MAX_MEMORY = 2**30
_MAX_REASON_LENGTH = 1000
# These tags only mark the assistant's words for training.
_GENERATION_TAG = re.compile(r"({%-?\s*)(end)?generation(\s*-?%})")


class _RefusalError(Exception):
    """The template rejects the messages."""


def _render(source: str, variables: dict[str, Any], longest: int) -> tuple[str, str]:
    """Renders a template, and returns the kind of outcome with the text or the reason for failure."""
    try:
        text = _compiled(source).render(variables)
    except _RefusalError as refusal:
        return "refused", str(refusal)[:_MAX_REASON_LENGTH]
    except (jinja2.TemplateSyntaxError, SyntaxError) as error:
        return "failed", f"is not valid Jinja: {error}"[:_MAX_REASON_LENGTH]
    except MemoryError:
        return "failed", f"needs more memory than the limit of {_MAX_MEMORY >> 30} GiB"
    except Exception as error:  # A template is a program, and can fail in any way.
        return "failed", f"failed: {error}"[:_MAX_REASON_LENGTH]
    if len(text) > longest:
        return "failed", f"makes more text than the limit of {longest >> 20} MiB"
    return "text", text


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    """Compiles a template as transformers does, but lets it modify lists, as the templates in GGUF files do."""
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    return environment.from_string(_GENERATION_TAG.sub(r"\1\2with\3", source))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and cannot serialize the iterators that other filters return."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_listed, **options)


def _listed(value: object) -> list[Any]:
    if not isinstance(value, Iterator):
        raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
    return list(value)


def _refuse(reason: str) -> NoReturn:
    raise _RefusalError(reason)


def _format_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)


def _try_grammar(grammar: str, stack_bytes: int) -> tuple[str, str]:
    """Compiles a grammar only to see whether that finishes within the process's limits."""
    import llguidance

    threading.stack_size(stack_bytes)
    trial = threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[grammar])
    trial.start()
    trial.join()
    return "text", ""


def _gbnf_to_lark(grammar: str) -> tuple[str, str]:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return "text", any_to_lark(grammar)
    except Exception as error:  # The converter raises nothing more specific.
        return "failed", str(error)[:_MAX_REASON_LENGTH]


_TASKS: dict[str, Callable[..., tuple[str, str]]] = {"render": _render, "try": _try_grammar, "convert": _gbnf_to_lark}


def main() -> None:
    if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[0] < _MAX_MEMORY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It then ends the process, even within C.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin.buffer:
        request = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, request.pop("seconds"))
        reply = _TASKS[request.pop("task")](**request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
