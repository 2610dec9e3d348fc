"""One launch for all the scenarios of interrupted_calls.py, since importing TorchRec takes longer than they do."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shardwright
from tests.python.models import Ranker

SCRIPT = Path(__file__).with_name("interrupted_calls.py")
SCENARIOS = re.findall(r"^def (\w{20,})\(\):", SCRIPT.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def launch(root, tmp_path_factory):
    folder, environment = tmp_path_factory.mktemp("calls"), os.environ | {"PYTHONPATH": str(root)}
    command = [sys.executable, "-W", "ignore", SCRIPT, *SCENARIOS]
    return folder, subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(launch, scenario):
    folder, result = launch
    assert (folder / scenario).exists(), result.stderr


def test_the_exit_is_clean_and_leaves_no_partial_file(launch):
    folder, result = launch
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert {file.name for file in folder.iterdir()} <= {"model", "saved", "busy", *SCENARIOS}


@pytest.mark.parametrize("path", [3, None, "a\0b"])
def test_a_path_of_the_wrong_type_is_one_of_our_errors(path):
    with pytest.raises(shardwright.InvalidInputError, match="must be a path"):
        shardwright.export(Ranker(), path)
