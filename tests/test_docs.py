"""The manual's examples run, and use only public names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from paths import ROOT

import ktiree

TUTORIAL = ROOT / "docs/custom-operators.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, languages="python"):
    return re.findall(rf"```({languages})\n(.*?)```", page.read_text(), re.DOTALL)


EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    if page != TUTORIAL
    for number, (_, code) in enumerate(blocks(page))
]


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES)
def test_the_example_runs(code):
    exec(code, {})


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    names, printed, file_names = {}, "", iter(re.findall(r"Save it as `(.*?)`", TUTORIAL.read_text()))
    for language, code in blocks(TUTORIAL, "python|mlir|c|sh"):
        if language in ("mlir", "c"):
            Path(next(file_names)).write_text(code)
        elif language == "sh":
            printed += subprocess.check_output(["sh", "-ec", code], text=True)
        else:
            with monkeypatch.context() as patch:
                if "Operator.load" in code:
                    patch.setenv("KTIREE_CACHE", str(tmp_path / "empty"))
                    patch.setitem(sys.modules, "iree.compiler", None)
                    patch.setitem(sys.modules, "ziglang", None)
                exec(code, names)
    assert {"deployed", "deployed_distances"} <= names.keys()
    assert not (tmp_path / "empty/modules").exists()
    assert re.search(r"\d +(gate_up|activate_rows)$", printed, re.MULTILINE)  # The profile's row.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_use_only_public_names(page):
    code = "".join(code for _, code in blocks(page))
    reached = re.findall(r"(?<![\w/-])ktiree\.(\w+)", re.sub(r"@ktiree\.\w+", "", code))
    assert set(reached) <= {*ktiree.__all__, "integrations"}
    assert not re.findall(r"\._[a-z]\w*", code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(`+).*?\1", "code", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / path if path else page).read_text()
        headings = (re.sub(r"[^\w -]", "", each.lower()) for each in re.findall(r"^#+ (.*)", text, re.MULTILINE))
        assert not anchor or anchor in [each.replace(" ", "-") for each in headings], path


def test_the_family_in_the_manual_is_the_real_file():
    assert [code for _, code in blocks(ROOT / "docs/extending.md", "py")] == [(ROOT / "models/olmo3.py").read_text()]
