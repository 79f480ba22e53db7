"""Signals, closes, forks and the exit give no hang and no changed result. Each case has a process of its own."""

import subprocess
import sys

import pytest
from paths import SUPPORT


def run(case, model, rounds, shards):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", SUPPORT / "run_stress.py", case, model]
    result = subprocess.run([*command, str(rounds), str(shards)], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("rounds", [100, 2000])
@pytest.mark.exhaustive(when=lambda rounds, shards: rounds > 100)
def test_interrupts_beside_a_second_thread(tiny_granite, rounds, shards):
    assert run("interrupts", tiny_granite, rounds, shards) == "ok\n"


@pytest.mark.parametrize(("rounds", "shards"), [(300, 1), (5000, 1), (500, 2)])
@pytest.mark.exhaustive(when=lambda rounds, shards: rounds > 300)
def test_closing_a_runtime(tiny_granite, rounds, shards):
    assert run("closes", tiny_granite, rounds, shards) == "ok\n"


@pytest.mark.parametrize("shards", [1, 2])
def test_forking_while_another_thread_generates(tiny_granite, shards):
    assert run("forks", tiny_granite, 50, shards) == "ok\n"


def test_an_exit_handler_can_generate_beside_a_daemon_thread(tiny_granite):
    assert run("exit", tiny_granite, 1, 1) == "ok\nafter the exit\n"
