"""The wheel and `pip install`, in clean environments outside the checkout, with no PyTorch."""

import json
import os
import shutil
import sys
import zipfile

import pytest

from tests.server.tables import served_state, write_version
from tools.interop.server import Server

CONFIG = {"tables": [{"name": "movie", "num_embeddings": 1000, "embedding_dim": 64, "pooling_factors": [3]}]}
PLAN_IN_PYTHON = """
import importlib.util, shardwright
assert importlib.util.find_spec("torch") is None
plan = shardwright.plan("model.json", world_size=2, profile=shardwright.profile("batch.json"))
print(plan, shardwright.__version__)
try:
    shardwright.shard_quant_model
except ModuleNotFoundError as error:
    print(error)
print(open("/proc/self/maps").read())
"""


def install(run, folder, *arguments, python=sys.executable):
    run(python, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", *arguments, cwd=folder)


def check_installed(run, folder):
    """With nothing else on PATH, so with no conda."""
    options = {"cwd": folder, "env": {"PATH": str(folder / "venv/bin")}}
    (folder / "model.json").write_text(json.dumps(CONFIG))
    (folder / "batch.json").write_text('{"movie": [[1], [], [0, 1]]}')
    rows = {"ebc.embedding_bags.movie.weight": {"dtype": "F16", "shape": [1000, 64], "data_offsets": [0, 128_000]}}
    header = json.dumps(rows).encode()
    halves = b"\x00\x40" * 64 + b"\x00\x42" * 64 * 999  # The first row is all 2, and the others all 3.
    (folder / "weights").write_bytes(len(header).to_bytes(8, "little") + header + halves)

    run("shardwright", "plan", "model.json", "--world-size", 4, "--memory", "20KiB", "-o", "plan.json", **options)
    inputs = ["model.json", "--plan", "plan.json", "--weights", "weights", "--input", "batch.json"]
    run("shardwright", "run", *inputs, "-o", "output", **options)
    assert list(memoryview((folder / "output").read_bytes()[-3 * 64 * 4 :]).cast("f")) == [3] * 64 + [0] * 64 + [5] * 64
    run("shardwright", "verify", *inputs, **options)
    assert "needs torch, which is not" in run("shardwright", "verify", *inputs, "--processes", code=1, **options)
    assert "No such file" in run("shardwright", "plan", "missing.json", code=2, **options)

    write_version(folder / "venv/bin/shardwright", folder / "ranker", 1)
    with Server(folder / "venv/bin/shardwright", folder / "ranker", env=options["env"]) as server:
        assert served_state(server) == (1, 0)

    printed = run("python", "-c", PLAN_IN_PYTHON, **options)
    assert "shardwright.shard_quant_model needs torch" in printed
    for library in ("libfmt", "libhwy", "liburing"):
        assert all("/shardwright.libs/" in line for line in printed.splitlines() if library in line)
        assert library in printed


def test_the_wheel(run, tmp_path):
    install(run, tmp_path, os.environ["SHARDWRIGHT_WHEEL"])
    check_installed(run, tmp_path)


def test_the_wheel_is_typed_portable_and_free_of_the_toolchain():
    assert "-cp312-abi3-manylinux_" in os.environ["SHARDWRIGHT_WHEEL"]
    with zipfile.ZipFile(os.environ["SHARDWRIGHT_WHEEL"]) as wheel:
        assert {"shardwright/py.typed", "shardwright/_native.pyi"} <= set(wheel.namelist())
        for name in wheel.namelist():
            assert os.environ["SHARDWRIGHT_CACHE"].encode() not in wheel.read(name), name
            assert b"libtorch_cpu" not in wheel.read(name), name


@pytest.mark.release
@pytest.mark.parametrize("python", [sys.executable, "python3.11"])
def test_pip_install_from_a_git_url(run, root, tmp_path, python):
    """It installs what is committed."""
    if shutil.which(python) is None:
        pytest.skip(f"{python} is not installed")
    install(run, tmp_path, f"git+{root.as_uri()}", python=python)
    check_installed(run, tmp_path)


@pytest.mark.release
def test_the_build_with_cuda_also_works_on_the_cpu(run, root, tmp_path):
    install(run, tmp_path, root, "--config-settings", "cuda=true")
    check_installed(run, tmp_path)
    (extension,) = tmp_path.glob("venv/lib/*/site-packages/shardwright/_native*.so")
    assert b".nv_fatbin" in extension.read_bytes()
