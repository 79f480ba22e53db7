"""Runs a compiler in a subprocess."""

import importlib.util
import re
import subprocess

from ktiree.errors import Error


class ToolError(Error):
    """A compiler failed. `name` is what the message calls its input."""

    def __init__(self, tool: str, status: int, output: str, name: str) -> None:
        # clang and IREE have different versions of LLVM, of which each lacks a few of the other's CPU features.
        output = re.sub(r"^.* is not a recognized feature .*\n", "", output, flags=re.M)
        diagnostics = re.sub(r"^<stdin>:(\d+):\d+:", lambda at: f"{name}, line {at[1]}:", output, flags=re.M)
        super().__init__(f"{tool} failed with status {status}:\n{diagnostics[:4000]}")
        self.tool, self.status, self.output = tool, status, output


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def run_tool(tool: str, command: list[str], text: str = "", name: str = "<stdin>", folder: str | None = None) -> str:
    result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=False, cwd=folder)
    if result.returncode:
        raise ToolError(tool, result.returncode, result.stderr, name)
    return result.stdout
