"""Runs any `llama-bench` as a baseline: llama.cpp's, or that of a fork such as ik_llama.cpp."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ktiree.measuring.workloads import DECODE_TOKENS, PREFILL_TOKENS
from ktiree.utils.files import content_hash

Flags = list[str]

_QUANTIZED_CACHE = ["-ctk", "q8_0", "-ctv", "q8_0"]


class Task(NamedTuple):
    """A prefill of `tokens` tokens, or decode at that depth."""

    decodes: bool
    tokens: int

    def __str__(self) -> str:
        if not self.decodes:
            return f"prefill of {self.tokens}"
        return f"decode at {self.tokens}" if self.tokens > 1 else "decode"


class LlamaBench:
    def __init__(self, program: Path, file: Path, threads: int) -> None:
        self._command = [str(program), "-m", str(file), "-t", str(threads), "-o", "json"]
        self._usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
        self._notes = file.with_name(f"{file.stem}-{content_hash(program.read_bytes(), str(threads))}.json")

    def best_flags(self, tasks: Sequence[Task]) -> dict[Task, Flags]:
        """Returns the fastest flags for each task: weight options for short tasks, and the KV cache type for long ones.

        The search takes as long as two rounds, so its result is stored beside the model's file.
        """
        noted = json.loads(self._notes.read_text()) if self._notes.exists() else {}
        for task in tasks:
            if str(task) not in noted:
                is_long = task.tokens > PREFILL_TOKENS
                short = Task(task.decodes, 1 if task.decodes else PREFILL_TOKENS)
                options = [noted[str(short)], noted[str(short)] + _QUANTIZED_CACHE] if is_long else self._options()
                rates = [self.rate(task, flags, 1 if is_long else 3) for flags in options]
                noted[str(task)] = options[rates.index(max(rates))]
                self._notes.write_text(json.dumps(noted))
        return {task: noted[str(task)] for task in tasks}

    def rate(self, task: Task, flags: Flags, repeats: int = 1) -> float:
        """Returns the best repeat's tokens per second, since a short task's first repeat includes the warm-up."""
        if not task.decodes:
            sizes = ["-p", task.tokens, "-n", 0]
        elif task.tokens == 1:
            sizes = ["-p", 0, "-n", DECODE_TOKENS]
        elif "-gp " in self._usage:
            sizes = ["-p", 0, "-n", 0, "-gp", f"{task.tokens},{DECODE_TOKENS}"]
        else:
            sizes = ["-p", 0, "-n", DECODE_TOKENS, "-d", task.tokens]
        command = [*self._command, *flags, *map(str, [*sizes, "-r", repeats])]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
        (test,) = json.loads(result.stdout[result.stdout.index("[\n") :])
        return 1e9 * (DECODE_TOKENS if task.decodes else task.tokens) / float(min(test["samples_ns"]))

    def _options(self) -> list[Flags]:
        if "--run-time-repack" not in self._usage:
            unmapped = ["-lm", "none"] if "--load-mode" in self._usage else ["-mmp", "0"]
            return [["-fa", "1"], ["-fa", "1", *unmapped]]
        merged = [each for flag in ("-muge", "-mqkv") if f"{flag}," in self._usage for each in (flag, "1")]
        return [["-thp", "1", "-rtr", repacks, *more] for repacks in "01" for more in ([], merged)]
