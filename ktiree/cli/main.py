"""The entry point, which turns a user's mistake into one message."""

import sys
import warnings

import typer

from ktiree.cli.bench import bench
from ktiree.cli.info import info
from ktiree.cli.run import run
from ktiree.errors import Error

app = typer.Typer(
    help="Run mixture-of-experts models on CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (run, info, bench):
    app.command()(command)


def main() -> None:
    warnings.formatwarning = lambda message, *place: f"warning: {message}\n"
    try:
        app(prog_name="ktiree")
    except Error as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: out of memory; try --weights int4, or a shorter prompt")
