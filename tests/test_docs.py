"""Runs each page's examples as a user's project outside the checkout.

A python block that starts with `# name.py` is saved as that file. The others run as one script, and then the
commands of the console blocks.
"""

import re
import runpy
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT

from lightrl.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    if page.name == "multi-agent.md":
        pytest.importorskip("pettingzoo")
    script = ""
    for block in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / name[1]).write_text(block)
        else:
            script += block
    (tmp_path / "script.py").write_text(script)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    runpy.run_path("script.py", run_name="__main__")
    for command in (line.removeprefix("$ ") for block in blocks(page, "console") for line in block.splitlines()):
        program, *words = shlex.split(command)
        assert (main(words) if program == "lightrl" else subprocess.call([program, *words])) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] in ([], ["api.md"])  # generated
