"""The entry point, which turns a user's mistake into one message."""

import sys
import warnings

import typer

from ktiree.cli.bench import bench
from ktiree.cli.building import bundle, compile, verify
from ktiree.cli.info import info
from ktiree.cli.run import run
from ktiree.errors import Error
from ktiree.targets import TARGETS

app = typer.Typer(
    help="Run mixture-of-experts models on CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (run, info, bench, compile, bundle, verify):
    app.command()(command)


def main() -> None:
    warnings.formatwarning = lambda message, *place: f"warning: {message}\n"
    try:
        app(_with_targets_apart(sys.argv[1:]), prog_name="ktiree")
    except Error as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: out of memory; try --weights int4, or a shorter prompt")


def _with_targets_apart(words: list[str]) -> list[str]:
    """Lets `--target a b` mean `--target a --target b`. Any word counts, unless it may be the model."""
    if words[:1] not in (["compile"], ["bundle"]):
        return words
    names = {name for target in TARGETS for name in (target.name, target.label)}
    model_is_past = words[0] == "compile" or not "".join(words[1:2]).startswith("-")
    result: list[str] = []
    for word in words:
        follows_target = result[-2:-1] == ["--target"] and not word.startswith("-")
        result += ["--target", word] if follows_target and (model_is_past or word in names) else [word]
    return result
