"""Runs the examples of the README and of the manual's pages for Python, in order, from an empty folder."""

import contextlib
import csv
import io
import json
import random
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(code):
    lines = [code] if code.startswith("curl") else code.splitlines()
    return filter(None, (shlex.split(line, comments=True) for line in lines))


def run_blocks(found, run, command):
    """Returns what each block printed."""
    names, printed = {}, []
    for language, code in found:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            if language == "python" and "init_process_group" not in code:  # test_processes.py runs that under torchrun.
                Path("example.py").write_text(code)
                names = runpy.run_path("example.py", names)
                printed.append(output.getvalue())
        if language == "sh":
            for program, *arguments in commands(code):
                if program in ("shardwright", "tools/run") and arguments[0] != "serve":  # tests/server runs those.
                    printed.append(run(command, *arguments))
    return printed


@pytest.fixture
def empty_folder(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(root / "configs")
    return tmp_path


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("torchrec", "python", "serving", "checkpoints", "packages"))]
)
def test_examples(page, root, run, command, empty_folder):
    if "shardwright.package(" in (root / page).read_text() and torch.__version__ < "2.13":
        pytest.skip("packages need PyTorch 2.13")
    # The other pages go on from the model that this block builds.
    setup = blocks(root / "docs/torchrec.md")[0]
    assert setup[0] == "python"
    assert len(run_blocks([setup, *blocks(root / page)], run, command)) > 2


@pytest.mark.parametrize("page", ["capacity", "commands", "formats", "planner", "processes"])
def test_the_first_commands_of_a_page_run(page, root, run, command, empty_folder):
    first = next(block for block in blocks(root / f"docs/{page}.md") if block[0] == "sh")
    assert run_blocks([first], run, command)


@torch.enable_grad()
def test_the_tutorial_on_generated_ratings(root, run, command, empty_folder):
    rng = random.Random(0)
    with open("ratings.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["userId", "movieId", "rating", "timestamp"])
        for time in range(20_000):
            user, movie = rng.randint(1, 100), rng.randint(1, 9000)
            writer.writerow([user, movie, 1.0 + user % 5, 964_982_703 + time])
    trained, sharded, *_, verified = run_blocks(blocks(root / "docs/tutorial.md"), run, command)
    float_rmse, int8_rmse = (float(text.split()[-1]) for text in (trained, sharded))
    assert float_rmse < 0.5  # Guessing the mean gives 1.4.
    assert int8_rmse == pytest.approx(float_rmse, abs=0.01)
    assert len(json.loads(Path("plan.json").read_text())["plan"]["ebc"]["movie"]["ranks"]) > 1
    assert "equal the unsharded reference bit for bit" in verified


@pytest.mark.parametrize("page", ["models", "raw_ids", "spill"])
def test_a_page_prints_what_it_shows(page, root, run, command, empty_folder):
    code, (_, shown), *rest = blocks(root / f"docs/{page}.md")
    assert run_blocks([code, *rest], run, command)[0] == shown
