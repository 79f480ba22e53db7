"""Prompts and helpers for the tests of the prompt cache on disk."""

import contextlib
import subprocess
import sys
import threading

import numpy as np
import pytest

from ktiree.engine.stream import statistics_of
from ktiree.kvcache import prompt_files

DENSE, WINDOWED, HYBRID = FAMILIES = ["granitemoe", "gpt_oss", "qwen3_5"]
OTHERS = [pytest.param(each, marks=pytest.mark.exhaustive) for each in ("mistral", "deepseek_v3", "deepseek_v4")]
LETTERS = {"banned_tokens": [token for token in range(259) if not 64 <= token < 70], "repetition_penalty": 3}
OPENING = len("[assistant]")
every_family = pytest.mark.parametrize("family", FAMILIES)


def words(size, seed):
    return "".join(np.random.default_rng(seed).choice(list("abc def"), size))


def message(role, content):
    return {"role": role, "content": content}


SYSTEM = message("system", words(150, 0))
CHAT = [SYSTEM, message("user", words(140, 1))]
LONG = [words(400, seed) for seed in range(10, 16)]


def ask(model, prompt, **settings):
    """Returns the text, and how many of the prompt's tokens were cached and computed."""
    call = model.generate if isinstance(prompt, str) else model.chat
    text = "".join(stream := call(prompt, stream=True, **{"max_tokens": 12, **LETTERS, **settings}))
    return text, statistics_of(stream).cached, statistics_of(stream).prefilled


def settle(model):
    model._parts.engine.wait_for_disk()


def inspect(model, function):
    return model._parts.engine.call(function)


def files(cache, suffix=""):
    return sorted(path for path in cache.rglob(f"*{suffix}") if path.is_file())


def size(cache):
    return sum(path.stat().st_size for path in files(cache))


@contextlib.contextmanager
def stalled(name):
    """Stalls a function of `prompt_files` within `with`. Gives an event that is set once it has been called."""
    entered, released, original = threading.Event(), threading.Event(), getattr(prompt_files, name)

    def stall(*arguments):
        entered.set()
        assert released.wait(60)
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompt_files, name, stall)
        try:
            yield entered
        finally:
            released.set()


def run_script(code, *arguments):
    prelude = f"import os, signal, sys, ktiree\nLONG = {LONG}\nfrom ktiree.kvcache import dump_file, prompt_files\n"
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
