"""What the command promises about ranks, streams and large inputs, from the wheel and as Bazel builds it."""

import json
import os
import resource
import signal
import subprocess
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

TABLE = {"name": "t", "num_embeddings": 1000, "embedding_dim": 16}


@pytest.fixture(params=["wheel", "bazel"])
def shardwright(request, command, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config").write_text(json.dumps({"tables": [TABLE]}))
    Path("batch").write_text('{"t": [[1, 2]]}')
    save_file({"ebc.embedding_bags.t.weight": np.ones((1000, 16), "f")}, "float")
    return command if request.param == "wheel" else root / "bazel-bin/cli/shardwright"


def test_version(shardwright, run, root):
    version = tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]
    assert run(shardwright, "--version") == f"shardwright {version}\n"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


def is_gone(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def has_joined(process):
    """Rank 1 has a socket to the store, one that listens, and then one to rank 0."""
    return sum(file.is_socket() for file in Path(f"/proc/{process}/fd").iterdir() if int(file.name) > 2) >= 3


@pytest.fixture
def endless(shardwright):
    """A `bench` that would never end, and its two ranks as soon as they exist."""
    arguments = [
        "bench",
        "config",
        "--input",
        "batch",
        "--world-size",
        "2",
        "--processes",
        "--warmup",
        "1e15",
        "--timeout",
        "8",
    ]
    launcher = subprocess.Popen(
        [shardwright, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children")
    wait_until(lambda: len(children.read_text().split()) == 2)
    ranks = list(map(int, children.read_text().split()))
    wait_until(lambda: all(Path(f"/proc/{rank}/environ").read_bytes().count(b"\0RANK=") for rank in ranks))
    yield launcher, ranks
    launcher.kill()
    launcher.communicate()
    wait_until(lambda: all(map(is_gone, ranks)))


@pytest.mark.parametrize(
    ("rank", "sign", "joined"),
    [
        (0, signal.SIGSTOP, False),
        (1, signal.SIGSTOP, False),
        (0, signal.SIGKILL, False),
        (1, signal.SIGKILL, True),
        (0, signal.SIGSTOP, True),
    ],
)
def test_a_rank_that_stalls_or_dies_ends_the_command(endless, rank, sign, joined):
    launcher, ranks = endless
    if joined:
        wait_until(lambda: has_joined(ranks[1]))
    os.kill(ranks[rank], sign)
    message = launcher.communicate(timeout=120)[1]
    assert (launcher.returncode, message.count("error:")) == (1, 1), message
    assert all(map(is_gone, ranks))


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_end_with_the_launcher(endless, sign):
    launcher, ranks = endless
    wait_until(lambda: has_joined(ranks[1]))
    launcher.send_signal(sign)
    assert launcher.wait(120) == -sign
    assert wait_until(lambda: all(map(is_gone, ranks)))


WRITERS = {
    "plan": "plan config --json -o",
    "quantize": "quantize config --weights float -o",
    "quantize as JSON": "quantize config --weights float --json -o",
    "run": "run config --weights float --input batch --json -o",
    "explain": "explain config --html",
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_on_standard_output_holds_nothing_else(shardwright, writer):
    arguments = [shardwright, *WRITERS[writer].split()]
    subprocess.run([*arguments, "file"], capture_output=True, check=True)
    assert (
        subprocess.run([*arguments, "/dev/stdout"], capture_output=True, check=True).stdout == Path("file").read_bytes()
    )


@pytest.mark.parametrize("streams", ["2>/dev/full", "2>&-", ">/dev/full", ">&-", "<&- >&- 2>&-"])
@pytest.mark.parametrize("writer", WRITERS)
def test_files_agree_with_the_exit_code_when_a_stream_is_full_or_closed(shardwright, writer, streams):
    arguments = [shardwright, *WRITERS[writer].split()]
    subprocess.run([*arguments, "expected"], capture_output=True, check=True)
    Path("file").write_text("earlier")
    code = subprocess.run(["sh", "-c", f'exec "$@" {streams}', "-", *arguments, "file"], capture_output=True).returncode
    # A note that cannot be written is dropped. A result that cannot be is an error.
    assert code == (0 if streams.startswith("2") else 1)
    assert Path("file").read_bytes() == (Path("expected").read_bytes() if code == 0 else b"earlier")


@pytest.mark.parametrize("flag", ["--memory=1,024MiB", "--memory=1,5GiB", "--memory=16,384", "--batch-size=1.000"])
def test_a_number_that_could_be_read_in_two_ways_is_refused(shardwright, run, flag):
    assert flag.partition("=")[2] in run(shardwright, "plan", "config", flag, code=2)


def test_tied_tables_in_a_config_are_planned_and_verified_as_one(shardwright, run):
    Path("config").write_text(json.dumps({"tables": [TABLE, TABLE | {"name": "u", "tied_to": "ebc/t"}]}))
    run(shardwright, "plan", "config", "--world-size", 3, "--memory", "12KiB", "--batch-size", 4, "-o", "plan")
    tables = json.loads(Path("plan").read_text())["plan"]["ebc"]
    assert tables["t"] == tables["u"]
    run(shardwright, "verify", "config", "--plan", "plan")
    run(shardwright, "verify", "config", "--plan", "plan", "--weights", "float")


def test_ten_thousand_tables_in_two_thousand_files(shardwright, run):
    names = [f"ebc.embedding_bags.t_{i}.weight" for i in range(10_000)]
    for file in range(2000):
        save_file({name: np.full((2, 4), file, "f") for name in names[file::2000]}, str(file))
    index = "model.safetensors.index.json"
    Path(index).write_text(json.dumps({"weight_map": {name: str(i % 2000) for i, name in enumerate(names)}}))
    table = {"name": "t", "count": 10_000, "num_embeddings": 2, "embedding_dim": 4, "data_type": "FP32"}
    Path("config").write_text(json.dumps({"batch_size": 1, "tables": [table]}))
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))}
    run(shardwright, "quantize", "config", "--weights", index, "-o", "one", **limited)
    run(shardwright, "verify", "config", "--weights", index, **limited)
    written = load_file("one")
    assert [written[name].view("f")[1, 3] for name in names] == [i % 2000 for i in range(10_000)]
