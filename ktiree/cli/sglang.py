"""`ktiree sglang`: SGLang's server, with ktiree's experts in place of kt-kernel's."""

import importlib.util
import os
import sys

import typer

from ktiree.errors import Error, warn
from ktiree.integrations.shadow_path import shadowing_path
from ktiree.utils.progress import note


def sglang(context: typer.Context) -> None:
    """Start SGLang with ktiree's experts on the CPU. All arguments are SGLang's."""
    arguments = context.args
    if importlib.util.find_spec("sglang") is None:
        raise Error("SGLang is not installed; install sglang or sglang-kt in the environment that has ktiree")
    if not any(word.startswith(("--kt-weight", "--config", "--help", "-h")) for word in arguments):
        warn("without --kt-weight-path, SGLang keeps every expert on the GPU, and does not use ktiree")
    note("Starting SGLang, in which ktiree takes the place of kt-kernel")
    if arguments[:1] == ["serve"]:  # Accepts the spelling of `sglang serve`.
        arguments = arguments[1:]
    command = [sys.executable, "-P", "-m", "sglang.launch_server", *arguments]
    # Replacing this process leaves signals and the exit status to SGLang.
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": shadowing_path()})
