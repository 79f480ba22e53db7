"""What processes share: arrays, queues, signals and caches."""

import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import run_prefill
from reference import assert_same_bits, normal

import ktiree
from ktiree import ops


@pytest.fixture
def name():
    yield (name := f"ktiree-test-{uuid.uuid4().hex}")
    assert not list(Path("/dev/shm").glob(f"*{name}*"))


def prefilling(*arguments):
    return subprocess.Popen([sys.executable, run_prefill.__file__, *map(str, arguments)], stdin=subprocess.PIPE)


def test_one_process_prefills_and_another_decodes(tiny_granite, name):
    settings = {"max_tokens": 40, "temperature": 1.0, "seed": 1, "stream": True}
    wanted = "".join(ktiree.load(tiny_granite).generate(run_prefill.PROMPT, **settings))
    with ops.TokenQueue(name, receives=True) as queue, prefilling(name, tiny_granite) as other:
        ticket = queue.receive(timeout=300).tokens
        with ktiree.load(tiny_granite, context=256, shared_cache=name) as model:
            with pytest.raises(ktiree.Error, match="two users already"):
                ktiree.load(tiny_granite, context=256, shared_cache=name)
            with pytest.raises(ktiree.ArgumentError, match="ticket is damaged"), model.borrow_prompt(ticket[:-1]):
                pass
            with model.borrow_prompt(ticket):
                reply = model.generate(run_prefill.PROMPT, **settings)
                assert ("".join(reply), reply._statistics.prefilled) == (wanted, 1)
                begun = next(unfinished := model.generate(run_prefill.PROMPT, **settings))
            foreign = list(model._parts.prompts._foreign_blocks())
            model._parts.runner.cache.groups[0].pages.array[:, foreign] = 0  # As their owner may now do.
            assert begun + "".join(unfinished) == wanted
    assert other.returncode == 0


def test_lending_needs_a_shared_cache_and_holds_its_blocks(tiny_granite, name):
    with pytest.raises(ktiree.ArgumentError, match="needs context="):
        ktiree.load(tiny_granite, shared_cache=name)
    with (
        pytest.raises(ktiree.ArgumentError, match="load it with shared_cache="),
        ktiree.load(tiny_granite).lend_prompt(),
    ):
        pass
    with ktiree.load(tiny_granite, context=64, shared_cache=name) as model:
        text = model.generate("a", max_tokens=5)
        with model.lend_prompt() as ticket:
            with pytest.raises(ktiree.ArgumentError, match="other side"), model.borrow_prompt(ticket):
                pass
            with pytest.raises(ktiree.CacheFullError, match="lent"):
                model.generate("a")
        assert model.generate("a", max_tokens=5) == text


def test_layers_are_read_as_they_become_ready(name):
    own, queries = ktiree.KVCache(**run_prefill.SIZES), normal(1, 2, 32)
    with (
        ktiree.KVCache(**run_prefill.SIZES, shared=name) as cache,
        ops.LayerSignals(name, receives=True) as signals,
        prefilling(name, "layers") as other,
    ):
        for layer in range(3):
            assert signals.receive(timeout=300) == (layer, [[0, 0, 70]])
            ops.BlockAttention(own, layer)(normal(70, 128, seed=layer), [alone := own.sequence()], [70])
            assert_same_bits(
                cache.sequence(blocks=[3, 1], length=70).attend(layer, queries), alone.attend(layer, queries)
            )
            alone.close()
        assert signals.receive(timeout=0) is None
    assert other.returncode == 0


def test_a_shared_array(name):
    with pytest.raises(ktiree.Error, match=r"cannot attach.*No such file"):
        ops.SharedArray(name, [3], np.int32)
    with ops.SharedArray(name, [2, 3], np.int32, create=True) as made:
        code = f"from ktiree.ops import SharedArray; SharedArray({name!r}, [6], 'int32').array[4] = 7"
        assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""
        assert Path("/dev/shm", name).stat().st_mode & 0o777 == 0o600
        for arguments, create, message in [
            ((name, [6], np.int32), True, "exists already"),
            ((name, [7], np.int32), False, "has 24 bytes, and this array needs 28"),
            (("../etc", [1], np.int32), True, "letters, digits"),
            ((name, [3], object), False, "no such array"),
            ((name + "x", [2**50], np.int32), True, "cannot make"),
        ]:
            with pytest.raises(ktiree.Error, match=message):
                ops.SharedArray(*arguments, create=create)
    assert made.array.tolist() == [[0, 0, 0], [0, 7, 0]]


def test_a_killed_creator_leaves_nothing(name):
    code = (
        f"import os, ktiree; a = ktiree.ops.SharedArray({name!r}, [6], 'int32', create=True); os.kill(os.getpid(), 9)"
    )
    # Reading its output to the end also waits for the process that cleans up.
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=False).returncode == -9


def test_a_token_queue(name):
    with ops.TokenQueue(name) as sender:
        with pytest.raises(ktiree.Error, match="no receiver"):
            sender.send([1])
        with ops.TokenQueue(name, receives=True) as receiver:
            assert receiver.receive(timeout=0.01) is None
            sender.send([5, -1])
            sender.send([], finished=True)
            sender.send(range(50_000))
            assert [receiver.receive() for _ in range(3)] == [
                ([5, -1], False),
                ([], True),
                (list(range(50_000)), False),
            ]
            for call, message in [
                (lambda: ops.TokenQueue(name, receives=True), "a receiver already"),
                (sender.receive, "receives=True"),
                (lambda: sender.send([2**31]), "32 bits"),
            ]:
                with pytest.raises(ktiree.ArgumentError, match=message):
                    call()
    with pytest.raises(ktiree.Error, match="it is closed"):
        receiver.receive()
    with pytest.raises(ktiree.Error, match="no receiver"), ops.LayerSignals(name) as signals:
        signals.send(0, [[0, 0, 1]])


def test_page_locked_memory():
    def locked():
        return int(re.search(r"VmLck:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    before, page = locked(), os.sysconf("SC_PAGESIZE")
    with ops.PageLocked.zeros([page], np.uint8) as memory:
        assert (locked() - before, memory.array.ctypes.data % page, memory.array.any()) == (page, 0, False)
    with ops.PageLocked(np.ones(10)):
        assert locked() > before
    assert locked() == before
    with pytest.raises(ktiree.ArgumentError, match="contiguous"):
        ops.PageLocked(np.ones(10)[::2])
