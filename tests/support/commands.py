"""Runs the command line in a process of its own."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "ktiree"]


def run(*arguments, missing=(), **options):
    """The status, standard output and standard error. `missing` modules cannot be imported."""
    options = options if "stdin" in options else {"input": b""} | options
    script = f"import sys; sys.modules.update(dict.fromkeys({list(missing)})); from ktiree.cli.main import main; main()"
    command = [sys.executable, "-c", script] if missing else COMMAND
    result = subprocess.run([*command, *map(str, arguments)], capture_output=True, timeout=600, check=False, **options)
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def mistake(*arguments, **options):
    """The one message of a command that fails."""
    status, out, err = run(*arguments, **options)
    assert (status != 0, out, "Traceback" in err) == (True, "", False), err
    return err
