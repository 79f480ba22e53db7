import functools
import json
import os
import pty
import re
import signal
import subprocess
import tty

import pytest
import safetensors.numpy
import tiny_models
import torch
from commands import COMMAND, mistake, run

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


def test_a_conversation(tiny_granite):
    model, system, pasted = ktiree.load(tiny_granite), {"role": "system", "content": "Be"}, "One\n\nparagraph"
    first = model.chat([system, user(pasted)], **SETTINGS)
    second = model.chat([system, user(pasted), {"role": "assistant", "content": first}, user("Two")], **SETTINGS)
    afresh = model.chat([system, user("Two")], **SETTINGS)
    keyboard, terminal = pty.openpty()
    tty.setraw(terminal)  # So that keys which are typed ahead arrive as they are.
    keys = ["\x1b[200~One\r\rparagraph\x1b[201~", "", "/help", "x" * 300, "Twx\x7fo", "/reset", "Two", "\x04"]
    os.write(keyboard, "\r".join(keys).encode())
    status, out, err = run("run", tiny_granite, "--system", "Be", "--context", 256, *SAMPLED, stdin=terminal)
    assert (status, out) == (0, f"{first}\n{second}\n{afresh}\n")
    assert "context holds 256" in err
    assert "forgets the conversation" in err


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
    process = interruptible("run", folder, "Hi", "--raw", "--max-tokens", "1000000", "--repetition-penalty", "0.01")
    assert process.stdout.read(1)
    assert_ends_quietly_on_ctrl_c(process)


def test_ctrl_c_keeps_the_finished_answers_of_a_batch(folder, tmp_path):
    tiny_models.edit_json(folder / "config.json", max_position_embeddings=2**20)
    # The third has ended by the time that the first has.
    requests = [{"prompt": "a", "max_tokens": count, "end_tokens": []} for count in (30.0, 10**6, 3.0)]
    (batch := tmp_path / "batch.jsonl").write_text("\n".join(map(json.dumps, requests)))
    process = interruptible("run", folder, "--batch", batch)
    assert json.loads(process.stdout.readline())["id"] == 1
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert json.loads(out) == {"id": 3, "text": ktiree.load(folder).chat([user("a")], max_tokens=3), "finish": "length"}
    assert (process.returncode, b"1 unanswered" in err) == (130, True)


def test_info():
    status, out, _ = run("info", "--json", env=os.environ | {"KTIREE_TARGET": "generic"})
    facts = json.loads(out)
    assert (status, facts["target"], facts["target_reason"]) == (0, "generic", "named by KTIREE_TARGET")
    assert facts["threads"] == ktiree.Runtime().threads
    assert ktiree.Runtime().target in run("info")[1]


def test_version():
    assert run("--version") == (0, f"ktiree {ktiree.__version__}\n", "")


def test_info_on_a_model(folder):
    assert re.search(r"supported +yes", run("info", folder)[1])
    tiny_models.edit_json(folder / "config.json", max_position_embeddings=2**31 - 1)
    facts = json.loads(run("info", folder, "--context", 2**31 - 1, "--json")[1])
    assert not facts["fits"]
    cache_bytes = facts["context_that_fits"] * facts["cache_bytes_per_token"]
    assert 0.8 * facts["available_bytes"] < cache_bytes < facts["available_bytes"] - facts["weights_bytes"]
    assert facts["parameters"] == sum(
        each.size for each in safetensors.numpy.load_file(folder / "model.safetensors").values()
    )


def test_the_cache_is_listed_and_removed(folder):
    def listed():
        return {entry["name"]: entry["bytes"] for entry in json.loads(run("cache", "list", "--json")[1])}

    files = [ktiree.load(folder, weights=weights)._parts.weights_file for weights in (None, "int4")]
    names = [file.parent.parent.name for file in files]
    assert listed()[names[0]] == sum(path.stat().st_size for path in files[0].parent.rglob("*.*"))
    assert names[0] in run("cache", "list")[1]
    assert "has no entry .." in mistake("cache", "remove", "..")
    assert run("cache", "remove", names[0])[0] == 0
    assert [file.exists() for file in files] == [False, True]
    assert run("cache", "remove", folder)[0] == 0
    assert (listed().keys() & names, "modules" in listed(), folder.is_dir()) == (set(), True, True)


def test_perplexity_and_kl(tiny_granite):
    text = "The quick brown fox jumps over the lazy dog. " * 3
    options = ["-", "--context", 64, "--json", "--weights", "int4"]
    facts = json.loads(run("perplexity", tiny_granite, *options, "--against", "original", input=text.encode())[1])
    model = ktiree.load(tiny_granite, weights="int4")
    windows = torch.tensor(model.tokenize(text)[:128]).reshape(2, 64)
    found, original = (
        torch.cat([torch.tensor(logits(window.tolist())[32:-1]).double() for window in windows]).log_softmax(1)
        for logits in (model.logits, functools.partial(tiny_models.reference_logits, tiny_granite))
    )
    perplexity = torch.nn.functional.nll_loss(found, windows[:, 33:].flatten()).exp().item()
    kl = torch.nn.functional.kl_div(found, original, reduction="batchmean", log_target=True).item()
    assert (facts["tokens"], facts["perplexity"], facts["kl"]) == (
        62,
        pytest.approx(perplexity),
        pytest.approx(kl, rel=0.02),
    )
    assert "at least 4" in mistake("perplexity", tiny_granite, *options, input=b"a")


def test_bench(tiny_granite, tmp_path):
    sizes = ["--prompt-tokens", 100, "--depth", 300]
    facts = json.loads(run("bench", tiny_granite, "--json", "--profile", *sizes, "--trace", tmp_path / "trace")[1])
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert {each["name"] for each in events} >= {"embed", "store"}
    assert all(each["dur"] >= 0 and each["tid"] < facts["threads"] for each in events)
    for phase in ("prefill", "decode"):
        assert sum(facts[f"{phase}_ms_by_kernel"].values()) > 0
        shares = facts[f"{phase}_share_of_cores"]
        assert 1 >= shares["16"] >= shares["128"] > 0
    if facts["target"] != "generic":
        for phase in ("prefill", "decode"):
            assert {"store", "softmax_routes"} <= facts[f"{phase}_ms_by_kernel"].keys()
        experts = facts["decode_kernels"]["gate_up"]
        assert (experts["calls"], experts["workgroups"]) == (2, 4)  # Two layers; two routes of 64 outputs.
        assert experts["GOP/s"] == pytest.approx(experts["GB/s"] / 2, abs=0.1)  # Each f32 is multiplied and added.
        assert facts["decode_barriers"] <= 2 * 10 + 4
    assert "context holds 700" in mistake("bench", tiny_granite, "--depth", 700)
    assert "are for a model" in mistake("bench", "--depth", 7)
    assert facts["prefill_tokens_per_s"] > 0
    assert facts["decode_tokens_per_s"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "/no/such/model", "Hi"], "neither a folder nor a hub id"),
        (["run", "nobody/nothing", "Hi"], "downloading it failed"),
        (["run", ".", "Hi", "--weights", "int3"], "weights must be one of"),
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
