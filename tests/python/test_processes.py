"""A process for each rank, on loopback: process_group= under torchrun, and the wheel's command."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import shardwright
from tests.python.models import Ranker, assert_equal, batch
from tests.python.torchrun import torchrun

SCRIPT = Path(__file__).with_name("two_ranks.py")
SCENARIOS = re.findall(r"^def (\w+)\(\):", SCRIPT.read_text(), re.MULTILINE)


@pytest.fixture(scope="module", params=["1", "0"], ids=["shared_memory", "gloo"])
def two_ranks(root, tmp_path_factory, request):
    """One launch for all the scenarios, since importing TorchRec takes longer than they do."""
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWRIGHT_SHARED_MEMORY", request.param)
        return folder, torchrun(folder, root, SCRIPT, *SCENARIOS)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_under_torchrun(two_ranks, scenario):
    folder, result = two_ranks
    assert all((folder / f"{scenario}.{rank}").exists() for rank in range(2)), result.stderr


def test_the_ranks_exit_cleanly(two_ranks):
    assert two_ranks[1].returncode == 0, two_ranks[1].stderr


def test_the_manuals_example(root, tmp_path):
    setup = re.search(r"```python\n(.*?)```", (root / "docs/torchrec.md").read_text(), re.DOTALL)[1]
    examples = re.findall(r"```python\n(.*?)```", (root / "docs/python.md").read_text(), re.DOTALL)
    (example,) = (code for code in examples if "init_process_group" in code)
    (tmp_path / "example.py").write_text(f"import torch, shardwright\ntorch.manual_seed(0)\n{setup}{example}")
    result = torchrun(tmp_path, root, "example.py")
    assert result.returncode == 0, result.stderr


@pytest.fixture
def files(tmp_path):
    shardwright.export(Ranker(), tmp_path / "model", constraints={"*": {"sharding_types": ["table_wise"]}})
    shardwright.save_batch(batch(), tmp_path / "batch")
    return ["model", "--input", "batch", "--world-size", "2"]


@pytest.mark.parametrize("shares", [1, 0])
def test_the_command_starts_processes(run, command, files, tmp_path, monkeypatch, shares):
    monkeypatch.setenv("SHARDWRIGHT_SHARED_MEMORY", str(shares))
    report = run(command, "bench", *files, "--processes", "--callers", 3, "--iterations", 9, "--json", cwd=tmp_path)
    assert f'"ranks_in_shared_memory": {shares}' in report
    run(command, "run", *files, "-o", "alone", cwd=tmp_path)
    run(command, "run", *files, "-o", "together", "--processes", cwd=tmp_path)
    assert_equal(load_file(tmp_path / "together"), load_file(tmp_path / "alone"))


def test_the_command_under_torchrun(root, command, files, tmp_path):
    result = torchrun(tmp_path, root, "--no-python", command, "verify", *files)
    assert result.returncode == 0, result.stderr


def test_the_command_joins_after_a_restart_that_only_one_node_has_counted(command, files, tmp_path):
    """The node whose worker fails counts a restart. The other one starts its worker again without counting."""
    worker = """
        if [ ! -e started.$NODE ]; then
            touch started.$NODE
            [ $NODE = 1 ] && exec sleep 600
            until [ -e started.1 ]; do sleep 0.1; done
            exit 1
        fi
        echo $TORCHELASTIC_RESTART_COUNT >restarts.$NODE
        exec "$@"
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", "--no-python"]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--local-addr=127.0.0.1"]
    agents = [
        subprocess.Popen(
            [*launcher, f"--rdzv-conf=is_host={node}", "sh", "-c", worker, "-", command, "verify", *files],
            cwd=tmp_path,
            env=os.environ | {"NODE": str(node)},
        )
        for node in range(2)
    ]
    try:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert [(tmp_path / f"restarts.{node}").read_text() for node in range(2)] == ["1\n", "0\n"]
