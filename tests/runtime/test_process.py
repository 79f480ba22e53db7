"""Nothing crashes or hangs at exit, on Ctrl-C or after fork. Each case runs in a process of its own."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from ktiree.runtime.modules import Module
from ktiree.runtime.runtime import execution_of

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import ktiree

weights = np.random.default_rng(0).standard_normal((4, 256, 256)) / 16
inputs = np.ones((64, 256), np.float32), np.arange(128).reshape(64, 2) % 4, np.ones((64, 2))
moe = ktiree.MoE(weights, weights, weights)
expected = moe(*inputs)

def keep_calling():
    while True:
        moe(*inputs)

def works():
    return (moe(*inputs) == expected).all()
"""

CASES = {
    "exit with everything open": """
        cache = ktiree.KVCache(layers=1, kv_heads=1, query_heads=1, head_dim=8, max_tokens=64)
        sequence = cache.sequence()
        sequence.append(0, *np.ones((2, 1, 1, 8), np.float32))
        sequence.cycle = sequence, moe
        print("ok")
    """,
    "exit while daemon threads call": """
        for _ in range(3):
            threading.Thread(target=keep_calling, daemon=True).start()
        time.sleep(0.1)
        print("ok")
    """,
    "a call from an exit handler": """
        import atexit
        atexit.register(lambda: print("ok" if works() else "wrong"))
    """,
    "interrupts at any moment": """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for attempt in range(30):
            try:
                threading.Timer(0.001 + attempt / 7000, os.kill, (os.getpid(), signal.SIGINT)).start()
                keep_calling()
            except KeyboardInterrupt:
                assert works()
        print("ok")
    """,
    "fork while another thread calls": """
        threading.Thread(target=keep_calling, daemon=True).start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                sys.exit(0 if works() and ktiree.quantize(weights, "int4").dequantize().any() else 1)
            assert os.waitpid(child, 0)[1] == 0
        print("ok" if works() else "wrong")
    """,
    "a forked child that closes what it inherited": """
        runtime = ktiree.Runtime(threads=3)
        ktiree.Linear(weights[0], runtime=runtime)(inputs[0])
        if (child := os.fork()) == 0:
            runtime.close()
            del runtime, moe
            sys.exit(0)
        print("ok" if os.waitpid(child, 0)[1] == 0 else "wrong")
    """,
    "closing stops the threads": """
        def workers():
            tasks = [f"/proc/self/task/{task}/comm" for task in os.listdir("/proc/self/task")]
            return sum(open(task).read().startswith("iree-worker") for task in tasks)
        before = workers()
        with ktiree.Runtime(threads=3) as runtime:
            ktiree.Linear(weights[0], runtime=runtime)(inputs[0])
            time.sleep(0.2)
            assert workers() == before + 3
        time.sleep(0.2)
        print("ok" if workers() == before else "wrong")
    """,
}


def run(script):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, "ok\n", "")


@pytest.mark.parametrize("case", CASES)
def test_the_process_survives(case):
    run(PRELUDE + textwrap.dedent(CASES[case]))


def test_workers_stay_inside_the_affinity_mask():
    cpu = max(os.sched_getaffinity(0))
    check = f"""
        ktiree.Linear(weights[0], runtime=(crowded := ktiree.Runtime(threads=2)))(inputs[0])
        assert ktiree.Runtime().threads == 1
        assert all(os.sched_getaffinity(int(task)) == {{{cpu}}} for task in os.listdir("/proc/self/task"))
        print("ok")
    """
    run(f"import os; os.sched_setaffinity(0, [{cpu}])" + PRELUDE + textwrap.dedent(check))


def test_bytecode_outlives_its_module_and_is_loaded_once(tmp_path):
    """A worker that freed it would wait for the GIL, which a thread that closes the runtime holds."""
    original = execution_of(None).module("rows").path
    first = Module(shutil.copy(original, tmp_path / "copy.vmfb"))
    bytecode = first._bytecode
    del first
    assert sys.getrefcount(bytecode) > 2
    assert Module(original)._bytecode is bytecode
