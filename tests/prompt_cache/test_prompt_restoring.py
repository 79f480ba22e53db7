"""Prompts return from the disk, in a dense, a windowed and a hybrid model."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prompt_caches import (
    CHAT,
    DENSE,
    FAMILIES,
    HYBRID,
    LETTERS,
    LONG,
    OPENING,
    OTHERS,
    SYSTEM,
    ask,
    every_family,
    files,
    inspect,
    message,
    settle,
    stalled,
    words,
)
from servers import eventually

import ktiree
from ktiree.engine.model import job_for
from ktiree.kvcache import prompt_files


@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
def test_a_conversation_resumes_after_a_restart(load, expected, family):
    with load(family) as model:
        answer, cached, _ = ask(model, CHAT)
    assert cached == 0
    markup = len("[user]") + 1 + OPENING
    for messages, most in [
        (CHAT, OPENING),
        ([*CHAT, message("assistant", answer), message("user", "more")], 2 + markup + 4),
        ([SYSTEM, message("user", "x")], markup + 1),
        ([*CHAT, message("assistant", "No."), message("user", "x")], OPENING + 4 + markup + 1),
    ]:
        with load(family) as model:
            text, _, computed = ask(model, messages)
        assert computed <= most
        assert text == expected(family, messages)


@every_family
def test_a_step_writes_only_what_is_new_and_replaces_the_one_before(load, cache, family, monkeypatch):
    written, write_part, messages = [], prompt_files.write_part, list(CHAT)
    monkeypatch.setattr(
        prompt_files, "write_part", lambda path, arrays: written.append(path) or write_part(path, arrays)
    )
    for step in range(6):
        with load(family) as model:
            answer, _, computed = ask(model, messages)
        assert not step or computed < 64
        assert len(files(cache, ".record")) == 1
        assert len(set(written)) == len(written)
        assert set(files(cache, ".part")) <= set(written)
        # Every other reply is rewritten, as by a template that drops reasoning.
        messages += [message("assistant", answer[: 3 if step % 2 else None]), message("tool", words(15, step))]
    (record,) = map(prompt_files.read_record, files(cache, ".record"))
    assert {path.name for path in files(cache, ".part")} == record.parts.keys()
    with load(family) as model:  # The pinned snapshot has outlived all those steps and restarts.
        assert ask(model, [SYSTEM, message("user", "x")])[1] == len("[system]") + 151


@every_family
def test_an_evicted_prompt_returns_from_disk(load, expected, family):
    with load(family, cache_tokens=512) as model:
        for prompt in LONG[:3]:
            ask(model, prompt)
        assert ask(model, LONG[0]) == (expected(family, LONG[0]), 399, 1)


def test_only_the_blocks_that_memory_lacks_are_read(load, expected, monkeypatch):
    with load(DENSE) as model:
        ask(model, LONG[0])
    read, read_part = [], prompt_files.read_part
    monkeypatch.setattr(prompt_files, "read_part", lambda path, arrays: read.append(path) or read_part(path, arrays))
    with load(DENSE) as model:
        assert ask(model, LONG[0][:200] + "!")[1] == 192
        assert len(read) == 3
        assert ask(model, LONG[0]) == (expected(DENSE, LONG[0]), 399, 1)
        assert len(read) == 7


@every_family
def test_requests_that_arrive_together_share_one_restore(load, expected, family, monkeypatch):
    with load(family) as model:
        ask(model, LONG[0])
    read, read_part = [], prompt_files.read_part
    monkeypatch.setattr(prompt_files, "read_part", lambda path, arrays: read.append(path) or read_part(path, arrays))
    with load(family) as model:
        assert model.generate([LONG[0]] * 3, max_tokens=12, **LETTERS) == [expected(family, LONG[0])] * 3
    assert len(set(read)) == len(read) > 0


@every_family
def test_a_restore_holds_up_nobody_and_can_be_cancelled(load, expected, family):
    with load(family) as model:
        ask(model, LONG[0])
    with load(family) as model:
        with stalled("read_part") as entered, ThreadPoolExecutor(1) as pool:
            job = job_for(model._parts, LONG[0], {})
            waiting = pool.submit(model._parts.engine.run, job)
            assert entered.wait(60)
            assert ask(model, LONG[1])[0] == expected(family, LONG[1])
            assert (waiting.done(), job.last_scheduled) == (False, 0)
            model._parts.engine.cancel([job])
            waiting.result(60)
            text = ask(model, LONG[2])[0]  # It must not get the blocks that are still being read into.
        settle(model)
        assert ask(model, LONG[2]) == (text, 399, 1)
        assert ask(model, LONG[0]) == (expected(family, LONG[0]), 399, 1)


@every_family
def test_a_request_waits_only_for_blocks_that_it_needs(load, expected, family):
    with load(family, cache_tokens=640) as model, ThreadPoolExecutor(1) as pool:
        with stalled("write_part") as entered:
            ask(model, LONG[0])
            assert entered.wait(60)
            assert ask(model, "short")[0] == expected(family, "short")
            waiting = pool.submit(ask, model, LONG[1])
            eventually(lambda: inspect(model, lambda scheduler: bool(scheduler._waiting_for_saves)))
            assert not waiting.done()
        assert waiting.result(60)[0] == expected(family, LONG[1])
        assert inspect(model, lambda scheduler: scheduler.preemptions) == 0
    with load(family) as model:
        assert ask(model, LONG[0]) == (expected(family, LONG[0]), 399, 1)


@every_family
def test_a_conversation_goes_on_during_its_save_and_a_slow_disk_skips_steps(load, expected, family, monkeypatch):
    written, write_record = [], prompt_files.write_record
    monkeypatch.setattr(prompt_files, "write_record", lambda *each: written.append(each) or write_record(*each))
    prompt = LONG[0]
    with load(family) as model, stalled("write_part") as entered:
        for _ in range(4):
            prompt += ask(model, prompt)[0] + "and"
            assert entered.wait(60)
    assert len(written) == 2
    with load(family) as model:
        assert ask(model, prompt) == (expected(family, prompt), len(prompt) - 4, 4)


@pytest.mark.exhaustive(when=lambda family: family != HYBRID)
@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
def test_a_crowded_cache_changes_no_text(load, saved, family):
    prompts = [LONG[index % 4][: 70 + 47 * (index % 7)] + "!" * (index % 3) for index in range(20)]
    settings = {"max_tokens": 70, "frequency_penalty": 0.3, **LETTERS}
    with ktiree.load(saved(family)) as model:
        texts = model.generate(prompts, **settings)
    for order in (1, -1):
        with load(family, cache_tokens=640) as model:
            assert model.generate(prompts[::order], **settings) == texts[::order]
            settle(model)

            def emptied(scheduler):
                scheduler.finish_transfers()
                for prefix in scheduler.prefixes:
                    scheduler.prefixes.remove(prefix)
                return scheduler.cache.free_tokens, scheduler.cache.used_slots

            assert inspect(model, emptied) == (640, 1)


def test_the_engines_thread_opens_no_file(load, monkeypatch):
    threads, original = set(), os.open
    monkeypatch.setattr(
        os, "open", lambda *each, **more: threads.add(threading.current_thread().name) or original(*each, **more)
    )
    for _ in range(2):
        with load(HYBRID) as model:
            ask(model, LONG[0])
    assert "ktiree-prompt-cache" in threads
    assert "ktiree-engine" not in threads
