"""Runs any `llama-bench` as a baseline: llama.cpp's, or that of a fork such as ik_llama.cpp."""

import json
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from ktiree.measuring.workloads import DECODE_TOKENS, PREFILL_TOKENS
from ktiree.utils.files import content_hash

Flags = list[str]
_Found = TypeVar("_Found")

BATCH_TOKENS = 4096  # The largest batch that is tried, and the prompt on which batches are compared.
TURN_DECODE_TOKENS = 4 * DECODE_TOKENS
_BATCHES = (512, 1024, 2048, BATCH_TOKENS)
_CACHES: list[Flags] = [[], ["-ctk", "q8_0", "-ctv", "q8_0"]]


class Turn(NamedTuple):
    """The times of a prefill, and of one token that is decoded after it."""

    prefill_seconds: float
    decode_seconds: float


class TurnFlags(NamedTuple):
    """The best options for a long prefill, and for decoding after it."""

    batch: Flags
    prefill_weights: Flags
    decode_weights: Flags
    prefill_cache: Flags
    decode_cache: Flags


class LlamaBench:
    """Finds the best flags for one file, and times it. A search is slow, so its result is stored beside the file."""

    def __init__(self, program: Path, file: Path, threads: int) -> None:
        self._program, self._file, self._threads = program, file, threads
        self._usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
        self._notes = file.with_name(f"{file.stem}-{content_hash(program.read_bytes(), str(threads))}.json")

    def loads(self) -> bool:
        try:
            return bool(self.prefill_seconds([], 1))
        except RuntimeError:
            return False

    def short_flags(self, *, decodes: bool) -> Flags:
        """Returns the best options for the weights, in decoding or in a short prefill."""

        def seconds(flags: Flags) -> float:
            return 1 / self.decode_rate(flags, 3) if decodes else self.prefill_seconds(flags, PREFILL_TOKENS, 3)

        return self._noted("decode" if decodes else "prefill", lambda: min(self._weight_options(), key=seconds))

    def turn_flags(self, tokens: int) -> TurnFlags:
        weights, decode_weights = (self.short_flags(decodes=each) for each in (False, True))

        def search() -> list[Flags]:
            batches = [["-b", str(BATCH_TOKENS), "-ub", str(size)] for size in _BATCHES]
            batch = min(batches, key=lambda each: self.prefill_seconds([*weights, *each], BATCH_TOKENS))
            turns = [self.turn([*weights, *batch, *cache], tokens) for cache in _CACHES]
            return [batch, *(_CACHES[times.index(min(times))] for times in zip(*turns, strict=True))]

        batch, prefill_cache, decode_cache = self._noted(f"turn of {tokens}", search)
        return TurnFlags(batch, weights, decode_weights, prefill_cache, decode_cache)

    def prefill_seconds(self, flags: Flags, tokens: int, repeats: int = 1, file: Path | None = None) -> float:
        """Returns the best repeat's time, since the first includes the warm-up. `file` replaces the slice's own."""
        return self._run([*flags, "-p", tokens, "-n", 0, "-r", repeats], file)[0]

    def decode_rate(self, flags: Flags, repeats: int) -> float:
        return DECODE_TOKENS / self._run([*flags, "-p", 0, "-n", DECODE_TOKENS, "-r", repeats])[0]

    def turn(self, flags: Flags, tokens: int) -> Turn:
        if "-gp " not in self._usage:  # llama.cpp does not time the prefill that leads to a depth.
            decoding = self._run([*flags, "-p", 0, "-n", TURN_DECODE_TOKENS, "-d", tokens, "-r", 1])[0]
            return Turn(self.prefill_seconds(flags, tokens), decoding / TURN_DECODE_TOKENS)
        decoding, log = self._run([*flags, "-p", 0, "-n", 0, "-gp", f"{tokens},{TURN_DECODE_TOKENS}", "-r", 1, "-v"])
        (milliseconds,) = re.findall(rf"prompt eval time = *([\d.]+) ms / *{tokens} tokens", log)
        return Turn(float(milliseconds) / 1e3, decoding / TURN_DECODE_TOKENS)

    def _run(self, arguments: Sequence[object], file: Path | None = None) -> tuple[float, str]:
        """Returns the seconds of the fastest repeat, and the log."""
        parts = [self._program, "-m", file or self._file, "-t", self._threads, "-o", "json", *arguments]
        result = subprocess.run(command := list(map(str, parts)), capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
        (samples,) = re.findall(r'"samples_ns": (\[.*?\])', result.stdout)
        return float(min(json.loads(samples))) / 1e9, result.stderr

    def _noted(self, key: str, search: Callable[[], _Found]) -> _Found:
        def notes() -> dict[str, _Found]:
            return json.loads(self._notes.read_text()) if self._notes.exists() else {}

        if key not in notes():
            found = search()
            self._notes.write_text(json.dumps(notes() | {key: found}))
        return notes()[key]

    def _weight_options(self) -> list[Flags]:
        if "--run-time-repack" not in self._usage:
            unmapped = ["-lm", "none"] if "--load-mode" in self._usage else ["-mmp", "0"]
            return [["-fa", "1"], ["-fa", "1", *unmapped]]
        merged = [each for flag in ("-muge", "-mqkv") if f"{flag}," in self._usage for each in (flag, "1")]
        return [["-thp", "1", "-rtr", repacks, *more] for repacks in "01" for more in ([], merged)]


def peers_for(file: Path, threads: int, programs: Sequence[tuple[str, Path]]) -> dict[str, LlamaBench]:
    """Returns those of the named programs that know the file's architecture and types."""
    peers = {label: LlamaBench(program, file, threads) for label, program in programs}
    for label in [label for label, peer in peers.items() if not peer.loads()]:
        print(f"{label} is left out, as it cannot load {file.name}", file=sys.stderr)
        del peers[label]
    return peers
