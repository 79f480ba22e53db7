"""Pipes, terminals, closed and full streams, and the files that a command saves."""

import json
import os
import pty
import re
import resource
import shlex
import stat
import subprocess
import threading

import pytest
import tiny_models
from commands import COMMAND, mistake, run

import ktiree
from ktiree.cli import terminal

SAMPLED = ["--max-tokens", "20", "--temperature", "1", "--seed", "3"]
SETTINGS = {"max_tokens": 20, "temperature": 1, "seed": 3}
CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def reply_to(source, text):
    return ktiree.load(source).chat([{"role": "user", "content": text}], **SETTINGS)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["Why?"], "piped\n\nWhy?"),
        (["-"], "piped"),
        (["Why?", "--prompt-file", "-"], "piped\nWhy?"),
        (["--prompt-file", "/dev/stdin"], "piped\n"),
    ],
)
def test_piped_text_is_used(tiny_granite, arguments, text):
    assert run("run", tiny_granite, *arguments, *SAMPLED, input=b"piped\n")[1] == reply_to(tiny_granite, text) + "\n"


def test_a_pipe_that_nobody_writes_to_is_given_up(monkeypatch, capsys):
    reading, writing = os.pipe()
    monkeypatch.setattr(terminal, "_TIMEOUT_SECONDS", 1.1)
    with os.fdopen(reading) as stdin, os.fdopen(writing, "w"):
        monkeypatch.setattr("sys.stdin", stdin)
        assert terminal.piped_text(is_needed=False) == ""
    assert "nothing was piped in" in capsys.readouterr().err


def fed_pipe(path, data):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[data], daemon=True).start()
    return path


def test_pipes_serve_as_files(tiny_granite, tmp_path):
    batch = fed_pipe(tmp_path / "batch", b'"Why?"\n')
    out = run("run", tiny_granite, "--batch", batch, "--prompt-file", "-", *SAMPLED, input=b"So. ")[1]
    assert json.loads(out)["text"] == reply_to(tiny_granite, "So. Why?")
    assert "only once" in mistake("run", tiny_granite, "--batch", "-", "--prompt-file", "/dev/stdin")
    assert "a pipe or a device" in mistake("run", "/dev/stdin", "Hi")
    model = ktiree.load(tiny_granite)
    model.generate("a" * 100, max_tokens=1)
    model.save_prompt(saved := tmp_path / "saved")
    (model := ktiree.load(tiny_granite)).load_prompt(fed_pipe(tmp_path / "prompt", saved.read_bytes()))
    list(stream := model.generate("a" * 101, max_tokens=1, stream=True))
    assert stream._statistics.prefilled == 1


def test_saving_follows_a_link_keeps_the_mode_and_leaves_other_things_alone(tiny_granite, tmp_path):
    (private := tmp_path / ("x" * 255)).touch(0o640)
    (link := tmp_path / "link").symlink_to(private)
    assert run("run", tiny_granite, "Hi", *SAMPLED, "--prompt-cache", link)[0] == 0
    assert (link.is_symlink(), stat.S_IMODE(private.stat().st_mode), private.read_bytes()[:6]) == (
        True,
        0o640,
        b"KTIREE",
    )
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "not a regular file" in mistake("run", tiny_granite, "Hi", "--prompt-cache", pipe)
    model = ktiree.load(tiny_granite)
    model.generate("a", max_tokens=1)
    for path in (pipe, tmp_path):
        with pytest.raises(ktiree.ArgumentError, match="not a regular file"):
            model.save_prompt(path)
    assert pipe.is_fifo()


def test_a_terminal_gets_no_control_characters(tiny_granite):
    settings = ["--max-tokens", "100", "--temperature", "1", "--seed", "1", "--min-p", "0"]
    exact = run("run", tiny_granite, "Hi", *settings)[1]
    assert CONTROL.search(exact)
    screen, stdout = pty.openpty()
    subprocess.run(
        [*COMMAND, "run", tiny_granite, "Hi", *settings], stdin=subprocess.DEVNULL, stdout=stdout, check=True
    )
    os.close(stdout)
    shown = b"".join(iter(lambda: _read(screen), b"")).decode().replace("\r\n", "\n")
    assert shown == CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", exact.replace("\r", ""))


def _read(screen):
    try:
        return os.read(screen, 4096)
    except OSError:  # Its other side is closed.
        return b""


def test_messages_spell_out_control_characters(folder):
    (folder / "chat_template.jinja").write_text("{{ raise_exception('\x1b]0;title\x07') }}")
    assert r"\x1b]0;title\x07" in mistake("run", folder, "Hi")
    assert r"no\x9bsuch" in mistake("run", "no\x9bsuch", "Hi")


@pytest.mark.parametrize(
    ("redirection", "status", "message"),
    [
        ("> /dev/full", 1, "cannot write the output: No space left on device"),
        (">&-", 1, "standard output is closed"),
        ("<&-", 0, "prefill"),
        ("2>&-", 0, ""),
        ("2> /dev/full", 0, ""),
    ],
)
def test_full_and_closed_streams(tiny_granite, redirection, status, message):
    reply = reply_to(tiny_granite, "Hi")
    command = f"{shlex.join([*COMMAND, 'run', str(tiny_granite), 'Hi', *SAMPLED])} {redirection}"
    result = subprocess.run(command, shell=True, input=b"", capture_output=True, check=False)
    assert (result.returncode, result.stdout.decode()) == (status, "" if status else reply + "\n")
    assert message.encode() in result.stderr
    assert result.stderr.count(b"\n") == bool(message)


@pytest.mark.parametrize("package", ["safetensors", "huggingface_hub"])
def test_a_missing_package_is_named(folder, package):
    source = folder if package == "safetensors" else "owner/name"
    assert f"pip install {package}" in mistake("run", source, "Hi", missing=[package])


def test_a_refused_reservation_names_the_context(folder):
    tiny_models.edit_json(folder / "config.json", max_position_embeddings=2**30)
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))}
    assert "ask for fewer with --context" in mistake("run", folder, "Hi", **limit)
    assert run("run", folder, "Hi", "--context", 100, **limit)[0] == 0
