import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def run():
    """Runs a program, requires its exit code, and returns what it printed."""

    def run(*command, code=0, **options):
        arguments = [str(argument) for argument in command]
        result = subprocess.run(arguments, capture_output=True, text=True, check=False, **options)
        assert result.returncode == code, (
            f"{arguments} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
        )
        return result.stdout + result.stderr

    return run


@pytest.fixture(scope="session")
def command():
    """The `shardwright` command that the wheel installed."""
    return Path(sys.executable).with_name("shardwright")


@pytest.fixture(scope="session")
def toolchain():
    return Path(os.environ["SHARDWRIGHT_ENV"])


def pytest_unconfigure(config):
    """Ends as tools/test does."""
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        count = {key: len(reporter.stats.get(key, [])) for key in ("passed", "failed", "error", "skipped")}
        skipped = f", {count['skipped']} skipped" if count["skipped"] else ""
        reporter.write_line(f"{count['passed']} passed, {count['failed'] + count['error']} failed{skipped}")
