"""Writing a bundle can be stopped at any point, and never costs the user a file."""

import contextlib
import errno
import itertools
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny_models
from commands import mistake, run

import ktiree
from ktiree.bundles import writer
from ktiree.bundles.origins import find_source
from ktiree.modeling.program import Build
from ktiree.runtime.runtime import execution_of


def write(model, folder, weights="int4"):
    execution = execution_of(None)
    return writer.write_bundle(
        find_source(model, weights, execution),
        folder,
        [Build(execution.target)],
        progress=False,
    )


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def expected(tiny_granite, tmp_path_factory):
    return contents(write(tiny_granite, tmp_path_factory.mktemp("whole")).folder)


def in_a_child(work):
    """Its wait status. It has the caller's imports, which makes each attempt quick."""
    if not (pid := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.parametrize("step", [7, 1])
@pytest.mark.exhaustive(when=lambda step, **_: step == 1)
def test_killed_before_each_change_to_the_disk(tiny_granite, expected, tmp_path, step):
    def write_until(folder, last):
        count = itertools.count()

        def deadly(function):
            def call(*arguments, **options):
                if next(count) == last:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments, **options)

            return call

        for name in ("pwrite", "posix_fallocate", "fsync", "replace", "unlink", "mkdir"):
            setattr(os, name, deadly(getattr(os, name)))
        write(tiny_granite, folder)

    for last in itertools.count(step=step):
        status = in_a_child(lambda: write_until(tmp_path / str(last), last))  # noqa: B023
        folder = tmp_path / str(last)
        with contextlib.suppress(ktiree.CheckpointError):
            ktiree.load(folder)
            assert expected.items() <= contents(folder).items()  # Whatever opens is whole.
        assert contents(write(tiny_granite, folder).folder) == expected
        if not status:
            break
        assert os.WIFSIGNALED(status)
    assert last > 50


def stopped_at(model, folder, monkeypatch, failing_write, error=KeyboardInterrupt, **options):
    """The writes that were made."""
    count, write_at = itertools.count(), writer.write_at

    def counted(*arguments):
        if next(count) == failing_write:
            raise error
        return write_at(*arguments)

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(writer, "write_at", counted)
        write(model, folder, **options)
    return next(count)


def test_resuming_skips_only_what_is_intact(tiny_granite, expected, tmp_path, monkeypatch):
    whole = stopped_at(tiny_granite, tmp_path / "whole", monkeypatch, None)
    for name in ("intact", "power cut"):
        stopped_at(tiny_granite, folder := tmp_path / name, monkeypatch, whole - 3)
        with pytest.raises(ktiree.CheckpointError, match="is unfinished"):
            ktiree.load(folder)
        if name == "power cut":
            (folder / "weights.irpa").write_bytes(bytes(len(expected["weights.irpa"])))
            os.truncate(journal := folder / "unfinished.jsonl", journal.stat().st_size - 5)
        assert (stopped_at(tiny_granite, folder, monkeypatch, None) < whole / 3) == (name == "intact")
        assert contents(folder) == expected


def test_an_unfinished_bundle_of_something_else_is_begun_again(tiny_granite, expected, tmp_path, monkeypatch):
    other = tiny_models.save("granitemoe", tmp_path / "other", seed=1)
    stopped_at(other, folder := tmp_path / "out", monkeypatch, 40)
    assert contents(write(tiny_granite, folder).folder) == expected


def test_a_full_disk(tiny_granite, expected, tmp_path, monkeypatch):
    with pytest.raises(ktiree.Error, match=r"cannot write the bundle .* No space"):
        stopped_at(tiny_granite, tmp_path, monkeypatch, 40, OSError(errno.ENOSPC, "No space"))
    limit = (resource.RLIMIT_FSIZE, (50_000, 50_000))
    assert "File too large" in mistake(
        "bundle", tiny_granite, "-o", tmp_path, "--weights", "int4", preexec_fn=lambda: resource.setrlimit(*limit)
    )
    assert contents(write(tiny_granite, tmp_path).folder) == expected


def test_what_exists_is_left_alone(tiny_granite, folder, expected, tmp_path):
    before = contents(folder)
    assert "is not empty" in mistake("bundle", folder, "-o", folder)
    assert "is a file" in mistake("bundle", folder, "-o", folder / "config.json")
    assert contents(folder) == before

    out = write(tiny_granite, tmp_path / "new/and/deep").folder
    started = time.time_ns()
    assert run("bundle", tiny_granite, "-o", out, "--weights", "int4")[0] == 0  # The same again changes nothing.
    with pytest.raises(ktiree.ArgumentError, match="is not empty"):
        write(tiny_granite, out, "int8")
    assert contents(out) == expected
    assert (out / "weights.irpa").stat().st_mtime_ns < started


def test_two_at_once_take_turns(tiny_granite, expected, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [tiny_granite] * 2, [tmp_path] * 2))
    assert contents(tmp_path) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--target", "avx2", "z80"], "there is no target 'z80'"), (["--weights", "int3"], "weights must be one of")],
)
def test_bad_options(tiny_granite, tmp_path, arguments, message):
    assert message in mistake("bundle", tiny_granite, "-o", tmp_path / "out", *arguments)
    assert not (tmp_path / "out").exists()
