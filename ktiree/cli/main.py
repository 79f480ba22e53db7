"""The entry point of the `ktiree` command, which reports a user's mistake as one message without a traceback."""

import os
import sys
import warnings
from typing import Annotated

import typer

from ktiree.cli import cache
from ktiree.cli.bench import bench
from ktiree.cli.building import bundle, compile, verify
from ktiree.cli.info import info
from ktiree.cli.perplexity import perplexity
from ktiree.cli.run import run
from ktiree.cli.serve import serve
from ktiree.cli.sglang import sglang
from ktiree.cli.terminal import flush_or_discard, prepare_streams, show
from ktiree.cli.tune import tune
from ktiree.errors import Error
from ktiree.tables.targets import TARGETS
from ktiree.utils.progress import note
from ktiree.version import __version__

app = typer.Typer(
    help="Run mixture-of-experts models on CPUs.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich's help boxes show each flag as if it took a value.
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)
for command in (run, serve, info, perplexity, bench, tune, compile, bundle, verify):
    app.command()(command)
app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False},
)(sglang)
app.add_typer(cache.app, name="cache")

_DISTRIBUTIONS = {
    "iree.compiler": "iree-base-compiler",
    "iree": "iree-base-runtime",
    "iree.runtime": "iree-base-runtime",
}


def _print_version(is_asked: bool) -> None:
    if is_asked:
        show(f"ktiree {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    warnings.showwarning = lambda message, *place, **more: note(f"warning: {message}")
    try:
        prepare_streams()
        app(_expand_targets(sys.argv[1:]), prog_name="ktiree")
    except (Error, MemoryError, ModuleNotFoundError, OSError) as error:
        if sys.stderr:
            note(f"error: {_explained(error)}")
        sys.exit(1)
    finally:
        flush_or_discard()


def _explained(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory; try --weights int4, a smaller --context, or a shorter prompt"
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = _DISTRIBUTIONS.get(error.name, error.name.partition(".")[0])
        return f"this needs the package {package}; install it with: pip install {package}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or 'cannot write the output'}: {error.strerror}"
    return str(error)


def _expand_targets(words: list[str]) -> list[str]:
    """Expands `--target a b` to `--target a --target b`, except for a word that may be the model or the source."""
    if words[:1] not in (["compile"], ["bundle"]):
        return words
    names = {name for target in TARGETS for name in (target.name, target.label)}
    model_is_past = words[0] == "compile" or not "".join(words[1:2]).startswith("-")
    result: list[str] = []
    for word in words:
        follows_target = result[-2:-1] == ["--target"] and not word.startswith("-")
        is_source = words[0] == "compile" and os.path.exists(word)  # noqa: PTH110 (Path.exists may raise)
        is_target = follows_target and (word in names or (model_is_past and not is_source))
        result += ["--target", word] if is_target else [word]
    return result
