"""The prompt cache's files: whose they are, their limit, and damage, crashes and other processes."""

import errno
import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pinned
import pytest
import servers
import tiny_models
from paths import DATA
from prompt_caches import (
    CHAT,
    DENSE,
    FAMILIES,
    HYBRID,
    LETTERS,
    LONG,
    OPENING,
    SYSTEM,
    WINDOWED,
    ask,
    every_family,
    files,
    inspect,
    message,
    run_script,
    settle,
    size,
)
from reference import assert_rows_close

import ktiree
from ktiree.bundles.identity import Identity


def test_salts_are_kept_apart_and_the_files_are_private(load, cache):
    former = os.umask(0)
    try:
        with load(DENSE) as model:
            ask(model, LONG[0], cache_salt="open sesame")
    finally:
        os.umask(former)
    for path in [cache, *cache.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    assert not any(b"sesame" in path.read_bytes() for path in files(cache))
    one = len(files(cache))
    with load(DENSE) as model:
        assert [ask(model, LONG[0], cache_salt=salt)[1] for salt in (None, "other", "open sesame")] == [0, 0, 399]
    assert len(files(cache)) == 3 * one


def test_a_guess_reuses_only_whole_blocks_or_messages(load):
    with load(DENSE) as model:
        answer = ask(model, LONG[0])[0]
        ask(model, CHAT)
    for prompt, cached in [
        (LONG[0][:150] + "!", 128),
        (LONG[0][:399] + "!", 384),
        ([SYSTEM, message("user", CHAT[1]["content"][:20] + "!")], len("[system]") + 151),
        (LONG[0] + answer[:5] + "!", 405),
        (LONG[0] + "?", 400),  # The record that had this prompt has been replaced by now.
    ]:
        with load(DENSE) as model:
            assert ask(model, prompt)[1] == cached


def test_other_models_and_settings_miss_and_delete_nothing(load, saved, cache, tmp_path):
    with load(DENSE) as model:
        ask(model, LONG[0])
    own = set(files(cache))
    foreign = [cache / "notes.txt", cache / ("0" * 40 + ".part"), cache / "prompts-v1/copy.part"]
    foreign.append(cache / "prompts-v2" / ("0" * 40 + ".record"))
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    other_weights = tiny_models.save(DENSE, tmp_path / "other", seed=1)
    for source, options in [(other_weights, {}), (saved(HYBRID), {}), (saved(DENSE), {"cache_dtype": "bf16"})]:
        with ktiree.load(source, prompt_cache=cache, **options) as model:
            assert ask(model, LONG[0])[1] == 0
    assert own <= set(files(cache))
    load(DENSE, prompt_cache_gb=1e-9).close()
    assert set(files(cache)) == set(foreign)


@pytest.mark.exhaustive(when=lambda anchor: anchor == "quest")
@pytest.mark.parametrize("anchor", ["dynamic", "quest"])
def test_sparse_attention_has_files_of_its_own(load, anchor):
    with load(DENSE) as model:
        ask(model, LONG[0])
    replies = []
    for _ in range(2):
        with load(DENSE, sparse_tokens=256, anchor=anchor) as model:
            replies.append(ask(model, LONG[0], max_tokens=60))
            replies[-1] += (inspect(model, importance),)
    assert [cached for _, cached, *_ in replies] == [0, 384 if anchor == "dynamic" else 399]
    assert replies[0][0] == replies[1][0]
    if anchor == "dynamic":
        assert_rows_close(replies[1][3], replies[0][3], 1e-4)


def importance(scheduler):
    blocks = scheduler.prefixes.latest.allocation.tables[0][:5]
    return scheduler.cache.groups[0].importance.array[:, blocks].reshape(-1, 64)


def flip(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


@pytest.mark.parametrize("suffix", [".record", ".part"])
@pytest.mark.parametrize(
    ("family", "damage"),
    [(DENSE, flip), (WINDOWED, lambda data: data[: len(data) // 2]), (HYBRID, flip), (DENSE, lambda data: b"")],
)
def test_a_damaged_file_is_a_miss_and_is_saved_anew(load, cache, family, suffix, damage, caplog):
    with load(family) as model:
        text = ask(model, LONG[0], max_tokens=1)[0]
    for path in files(cache, suffix):
        path.write_bytes(damage(path.read_bytes()))
    with load(family) as model:
        assert ask(model, LONG[0], max_tokens=1) == (text, 0, 400)
    assert "The prompt cache" in caplog.text
    with load(family) as model:
        assert ask(model, LONG[0] + "!")[1] == 400


def test_a_part_under_another_name_is_a_miss(load, cache):
    with load(DENSE) as model:
        text = ask(model, LONG[0])[0]
    shutil.copyfile(*files(cache, ".part")[:2])
    with load(DENSE) as model:
        assert ask(model, LONG[0]) == (text, 0, 400)


def test_deleting_the_folder_clears_the_cache(load, cache):
    with load(DENSE) as model:
        text = ask(model, LONG[0])[0]
    with load(DENSE) as model:
        settle(model)
        shutil.rmtree(cache)
        assert ask(model, LONG[0]) == (text, 0, 400)
    assert len(files(cache, ".record")) == 1


@every_family
def test_the_least_recently_used_prompt_leaves_first(load, cache, family):
    with load(family) as model:
        ask(model, LONG[0])
    limit = 2.5 * size(cache)
    with load(family, prompt_cache_gb=limit / 1e9) as model:
        for index in (1, 0, 2):
            ask(model, LONG[index])
            settle(model)
            assert size(cache) <= limit
    with load(family) as model:
        assert [ask(model, prompt)[1] for prompt in LONG[:3]] == [399, 0, 399]


@pytest.mark.parametrize("family", [DENSE, HYBRID])
def test_a_prompt_beyond_the_limit_keeps_its_start(load, cache, expected, family):
    with load(family) as model:
        ask(model, CHAT)
    limit = 0.7 * size(cache)
    shutil.rmtree(cache)
    with load(family, prompt_cache_gb=limit / 1e9) as model:
        ask(model, CHAT)
    assert size(cache) <= limit
    with load(family) as model:
        text, cached, _ = ask(model, CHAT)
    assert text == expected(family, CHAT)
    assert cached >= 128


def test_a_full_disk_is_a_logged_miss(load, cache, monkeypatch, caplog):
    with load(DENSE) as model:
        ask(model, LONG[0])
    before, calls = files(cache), []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with load(DENSE, cache_tokens=512) as model:
        monkeypatch.setattr(os, "fsync", fsync)
        assert [ask(model, LONG[index])[1] for index in (1, 2, 3, 1, 0)] == [0, 0, 0, 0, 399]
    assert "could not save a prompt: [Errno 28] No space" in caplog.text
    assert files(cache) == before


KILLED = """
model = ktiree.load(sys.argv[1], prompt_cache=sys.argv[2])
write_to, calls = dump_file.write_to, []
def dying(file, *arguments):
    calls.append(file)
    if len(calls) == 2:
        file.write(b"KTIREEPC")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    write_to(file, *arguments)
dump_file.write_to = dying
model.generate(LONG[0] + LONG[1][:200], max_tokens=1)
"""


@pytest.mark.parametrize(
    "family", [HYBRID, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in FAMILIES[:2])]
)
def test_a_kill_during_a_save_loses_nothing_that_was_saved(load, saved, cache, family):
    with load(family) as model:
        text = ask(model, LONG[0])[0]
    before = files(cache)
    assert run_script(KILLED, saved(family), cache).returncode == -signal.SIGKILL
    assert len(files(cache, ".partial")) == 1
    with load(family) as model:
        settle(model)
        assert files(cache) == before
        assert ask(model, LONG[0]) == (text, 399, 1)


FORKS_AND_EXITS = """
import threading
model = ktiree.load(sys.argv[1], prompt_cache=sys.argv[2], cache_tokens=512)
write_part, entered, released = prompt_files.write_part, threading.Event(), threading.Event()
prompt_files.write_part = lambda *each: (entered.set(), released.wait(), write_part(*each))
model.generate(LONG[0], max_tokens=1)
entered.wait()
if not os.fork():  # The child needs the blocks that the parent's thread is saving.
    prompt_files.write_part = write_part
    model.generate(LONG[1], max_tokens=1)
    sys.exit()
released.set()
assert os.wait()[1] == 0
ktiree.load(sys.argv[1], prompt_cache=sys.argv[2]).generate(LONG[2], max_tokens=1)  # Dropped, and never closed.
next(stream := model.generate(LONG[3], stream=True, min_tokens=100))
"""


def test_a_fork_and_an_exit_without_closing_save_everything(load, saved, cache):
    result = run_script(FORKS_AND_EXITS, saved(HYBRID), cache)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    with load(HYBRID) as model:
        assert [ask(model, prompt)[1] for prompt in LONG[:4]] == [399] * 4


@every_family
def test_closing_saves_an_unfinished_stream(load, family):
    with load(family) as model:
        next(stream := model.generate(LONG[0], stream=True, max_tokens=100, **LETTERS))
    del stream
    with load(family) as model:
        assert ask(model, LONG[0])[1] == 399


def test_two_models_on_one_folder_see_each_others_prompts(load, cache):
    with load(HYBRID) as first, load(HYBRID) as second, ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(lambda model, prompt: ask(model, prompt)[0], [first, second] * 2, LONG))
        settle(first)
        ask(second, LONG[4])  # Its save brings its index up to date.
        settle(second)
        assert ask(second, LONG[0]) == (texts[0], 399, 1)
    assert len(files(cache, ".record")) == 5


def test_the_server_resumes_after_sigterm(saved, cache, monkeypatch):
    def chat(url, key):
        body = {"model": "tiny", "messages": CHAT, "max_tokens": 12, "temperature": 0}
        headers = {"authorization": f"Bearer {key}"}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=60).json()
        usage = reply["usage"]
        return reply["choices"][0]["message"], usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    options = [saved(HYBRID), "--api-key", "sesame", "--api-key", "other"]
    slow_disk = "import os, time; os.fsync = lambda descriptor: time.sleep(0.05)"
    with servers.in_process(*options, "--prompt-cache", cache, "--prompt-cache-gb", 1, prelude=slow_disk) as (
        process,
        url,
    ):
        answer, everything = chat(url, "sesame")
        process.terminate()
        assert process.wait(60) == 0
    assert not any(b"sesame" in path.read_bytes() for path in files(cache))
    monkeypatch.setenv("KTIREE_PROMPT_CACHE", str(cache))
    with servers.in_process(*options) as (_, url):
        assert chat(url, "other") == (answer, everything)
        assert chat(url, "sesame") == (answer, OPENING)


def test_drafts_work_and_a_draft_model_saves_no_proposals(load, saved, expected, tmp_path):
    with ktiree.load(saved(DENSE), prompt_cache=tmp_path / "drafts") as draft:
        for cached in (0, 399):
            with load(DENSE) as model:
                assert ask(model, LONG[0], draft=draft)[:2] == (expected(DENSE, LONG[0]), cached)
    assert files(tmp_path / "drafts") == []


def test_a_saved_prompt_still_loads_beside_the_prompt_cache(load, tmp_path):
    with load(DENSE, cache_tokens=512) as model:
        ask(model, LONG[0])
        model.save_prompt(tmp_path / "prompt.kv")
        ask(model, LONG[1])
        model.load_prompt(tmp_path / "prompt.kv")
        assert ask(model, LONG[0][:300] + "!")[1] == 300


def test_mistakes_are_refused(saved, cache, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "prompts-v1").symlink_to(tmp_path)
    for options, reason in [
        ({"prompt_cache": tmp_path / "file"}, "not a folder"),
        ({"prompt_cache": tmp_path}, "is a link"),
        ({"prompt_cache": ""}, "must name a folder"),
        ({"prompt_cache": True}, "must name a folder"),
        ({"prompt_cache_gb": 1}, "needs a folder"),
        ({"prompt_cache": cache, "prompt_cache_gb": 0}, "more than 0"),
        ({"prompt_cache": cache, "prompt_cache_gb": float("nan")}, "finite"),
        ({"prompt_cache": cache, "shared_cache": "name", "context": 64}, "shared cache"),
    ]:
        with pytest.raises(ktiree.ArgumentError, match=reason):
            ktiree.load(saved(DENSE), **options)


@pytest.mark.parametrize(("family", "name"), [(WINDOWED, "81486a5797aa2f64cd43"), (HYBRID, "23a650aae40abfd8afdd")])
def test_a_folder_of_format_1(family, name, cache, tmp_path, monkeypatch):
    """The fixture knows its models by these names. tests/bundles/test_identity.py pins the names of today."""
    monkeypatch.setattr(Identity, "of", lambda manifest: Identity(name, name))
    shutil.copytree(DATA / "prompt_cache_v1", cache)
    source, prompt = pinned.save_model(family, tmp_path / "model"), "Once upon a time" * 4 + "!"
    with ktiree.load(source, prompt_cache=cache) as model, ktiree.load(source) as fresh:
        assert ask(model, prompt, max_tokens=1)[1] == 64
        tokens = [*model.tokenize(prompt), 1, 2]
        resumed = np.stack(tiny_models.decoded_logits(model, tokens, 65))
        assert_rows_close(resumed, fresh.logits(tokens)[65:], 3e-3)
