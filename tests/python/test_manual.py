"""Runs the examples of the README and of the manual's pages for Python, in order, from an empty folder."""

import re
import runpy
import shlex

import pytest


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/torchrec.md", "docs/python.md", "docs/serving.md", "docs/checkpoints.md"]
)
def test_examples(page, root, run, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(root / "configs")
    # The other pages go on from the model that this block builds.
    language, setup = blocks(root / "docs/torchrec.md")[0]
    assert language == "python"
    names, ran = {}, 0
    for language, code in [("python", setup), *blocks(root / page)]:
        if language == "python" and "init_process_group" not in code:  # test_processes.py runs that under torchrun.
            (tmp_path / "example.py").write_text(code)
            names = runpy.run_path("example.py", names)
            ran += 1
        if language == "sh":
            for program, *arguments in filter(None, (shlex.split(line, comments=True) for line in code.splitlines())):
                if program in ("shardwright", "tools/run"):
                    run(command, *arguments)
                    ran += 1
    assert ran > 2


def test_the_page_on_models_prints_what_it_shows(root, capsys):
    (_, code), (_, shown) = blocks(root / "docs/models.md")
    exec(code, {})
    assert capsys.readouterr().out == shown
