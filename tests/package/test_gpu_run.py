"""How tools/gpu-run judges a check. tools/gpu/rehearse runs the real ones."""

import json
import time

import pytest

from tools.gpu.checks import Check, Process, run_check
from tools.gpu.results import Results

GTEST_PASS = "[       OK ] A.B (3 ms)\n"
GTEST_SKIP = "a.cc:9: Skipped\nthere is no GPU\n[  SKIPPED ] A.C (0 ms)\n"


def outcome_of(folder, printed, then="true", seconds=60, **fields):
    process = Process(["sh", "-c", f'printf %s "$0"; {then}', printed])
    return run_check("stage", Check("check", [process], **fields), folder, time.time() + seconds)[0]


@pytest.mark.parametrize(
    ("printed", "then", "fields", "status", "detail"),
    [
        (GTEST_PASS + GTEST_SKIP, "true", {}, "passed", "1 passed, 0 failed, 1 skipped (there is no GPU)"),
        (GTEST_SKIP, "true", {}, "skipped", "there is no GPU"),
        ("SKIPPED [2] t.py:3: no driver\n0 passed, 0 failed, 2 skipped\n", "true", {}, "skipped", "no driver"),
        ("skipped: no driver\n", "exit 77", {}, "skipped", "no driver"),
        ("", "true", {}, "failed", "it ended with 0 passed, 0 failed"),
        (GTEST_PASS, "kill -SEGV $$", {}, "failed", "exit code -11: 1 passed, 0 failed"),
        ("error: no room\n", "exit 1", {}, "failed", "exit code 1: error: no room"),
        ("some differ", "true", {"summary": "all equal"}, "failed", "it did not print 'all equal'"),
        ("Device not supported", "exit 9", {"skip_if_printed": "not supported"}, "skipped", "not supported"),
    ],
)
def test_only_a_check_that_ran_and_held_passes(tmp_path, printed, then, fields, status, detail):
    outcome = outcome_of(tmp_path, printed, then, **fields)
    assert (outcome.status, outcome.detail) == (status, detail)


def test_a_check_that_runs_out_of_time_fails_and_keeps_what_it_measured(tmp_path):
    outcome = outcome_of(tmp_path, "| a | 1 |\n", "sleep 600", seconds=3, has_table=True)
    results = Results(tmp_path / "results", "A machine.", is_rehearsal=False)
    results.add(outcome, "printed")
    (saved,) = json.loads((tmp_path / "results/results.json").read_text())["outcomes"]
    assert (saved["status"], saved["detail"]) == ("failed", "it ran out of time")
    assert "| a | 1 |" in (tmp_path / "results/report.md").read_text()


def test_a_folder_without_a_kit_is_refused(run, root, tmp_path):
    assert "make a kit with tools/gpu-kit" in run(root / "tools/gpu-run", tmp_path, code=2)
