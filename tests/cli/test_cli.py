import json
import os
import pty
import signal
import subprocess

import pytest
import tiny_models
from commands import COMMAND, run

import ktiree

SAMPLED = ["--max-tokens", "20", "--temperature", "1", "--seed", "3"]
SETTINGS = {"max_tokens": 20, "temperature": 1, "seed": 3}


def user(content):
    return {"role": "user", "content": content}


def test_text_goes_to_stdout_and_speeds_to_stderr(tiny_granite):
    model = ktiree.load(tiny_granite)
    status, out, err = run("run", tiny_granite, "Hi", *SAMPLED)
    assert (status, out) == (0, model.chat([user("Hi")], **SETTINGS) + "\n")
    assert "prefill" in err
    assert (
        run("run", tiny_granite, "--raw", *SAMPLED, input=b"piped\n")[1] == model.generate("piped", **SETTINGS) + "\n"
    )


def test_a_conversation_keeps_its_history(tiny_granite):
    model = ktiree.load(tiny_granite)
    first = model.chat([user("One")], **SETTINGS)
    second = model.chat([user("One"), {"role": "assistant", "content": first}, user("Two")], **SETTINGS)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"One\n\n" + b"x" * 800 + b"\nTwo\n\x04")
    status, out, err = run("run", tiny_granite, *SAMPLED, stdin=terminal)
    assert (status, out) == (0, f"{first}\n{second}\n")
    assert "context holds 700" in err


def interruptible(*arguments):
    return subprocess.Popen(
        [*COMMAND, *arguments],
        stdin=pty.openpty()[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    )


def assert_ends_quietly_on_ctrl_c(process):
    process.send_signal(signal.SIGINT)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130


def test_ctrl_c_ends_a_conversation(tiny_granite):
    process = interruptible("run", tiny_granite)
    while b"Ctrl-C" not in (line := process.stderr.readline()):
        assert line
    assert_ends_quietly_on_ctrl_c(process)


def test_ctrl_c_stops_a_reply(folder):
    tiny_models.edit_json(folder / "config.json", max_position_embeddings=2**20)
    tiny_models.edit_json(folder / "generation_config.json", eos_token_id=[])
    (folder / "tokenizer_config.json").unlink()  # Now nothing ends the text.
    process = interruptible("run", folder, "Hi", "--raw", "--temperature", "1", "--max-tokens", "1000000")
    assert process.stdout.read(1)
    assert_ends_quietly_on_ctrl_c(process)


def test_info():
    status, out, _ = run("info", "--json", env=os.environ | {"KTIREE_TARGET": "generic"})
    facts = json.loads(out)
    assert (status, facts["target"], facts["target_reason"]) == (0, "generic", "named by KTIREE_TARGET")
    assert facts["threads"] == ktiree.Runtime().threads
    assert ktiree.Runtime().target in run("info")[1]


def test_bench(tiny_granite):
    facts = json.loads(run("bench", tiny_granite, "--json", "--profile")[1])
    for phase in ("prefill", "decode"):
        assert {"store", "pick"} <= facts[f"{phase}_ms_by_kernel"].keys()
        assert sum(facts[f"{phase}_ms_by_kernel"].values()) > 0
    assert facts["prefill_tokens_per_s"] > 0
    assert facts["decode_tokens_per_s"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "/no/such/model", "Hi"], "neither a folder nor a hub id"),
        (["run", "owner/name", "Hi"], "downloading it failed"),
        (["run", ".", "Hi", "--weights", "int5"], "weights must be one of"),
        (["run", ".", "Hi", "--temperature", "-1"], "temperature"),
        (["run", "."], "there is no prompt"),
        (["bench", "--target", "z80"], "unknown target"),
    ],
)
def test_a_mistake_gives_one_message(arguments, message):
    status, out, err = run(*arguments, env=os.environ | {"HF_HUB_OFFLINE": "1", "NO_COLOR": "1"})
    assert status != 0
    assert not out
    assert message in err
    assert "Traceback" not in err
