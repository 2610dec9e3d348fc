"""Trains TorchRec's DLRM on a sample of Criteo's click log, and serves it under torchrun on two hosts.

The hosts are network namespaces of the script's own, joined by a virtual cable and by nothing else. They vanish when it
ends. It needs `ip`, `unshare` and `nsenter`, and a kernel that allows user namespaces.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load_file

from tools.interop.check_criteo import MODULE_PATH, SPARSE_COLUMNS, train_dlrm
from tools.interop.command import Shardwright
from tools.interop.compare import compare
from tools.interop.torchrec_files import save_batch, save_json, save_tensors
from tools.interop.torchrec_model import look_up, quantize
from tools.interop.trained_check import magnitudes, make_repeatable

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # Reserved for documentation, so no real host has them.
RANKS_PER_HOST = 2
RANKS = RANKS_PER_HOST * len(ADDRESSES)

Host = list[str]  # The words that run a command there.


@contextmanager
def namespace(parent: Host, *kinds: str) -> Iterator[int]:
    """Yields a process that keeps new namespaces alive."""
    command = [*parent, "unshare", *kinds, "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        if keeper.stdout is None or not keeper.stdout.readline():
            sys.exit("error: cannot make a network namespace")
        yield keeper.pid


def inside(pid: int) -> Host:
    return ["nsenter", "--target", str(pid), "--user", "--net", "--preserve-credentials"]


@contextmanager
def two_hosts() -> Iterator[list[Host]]:
    with namespace([], "--map-root-user", "--net") as first, namespace(inside(first), "--net") as second:
        hosts = [inside(first), inside(second)]
        cable = f"ip link add cable0 type veth peer name cable1 netns {second}"
        subprocess.run([*hosts[0], *cable.split()], check=True)
        for i, (host, address) in enumerate(zip(hosts, ADDRESSES, strict=True)):
            for step in (f"address add {address}/24 dev cable{i}", f"link set cable{i} up", "link set lo up"):
                subprocess.run([*host, "ip", *step.split()], check=True)
        yield hosts


def torchrun(hosts: Sequence[Host], command: Sequence[object]) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--no-python", f"--nnodes={len(hosts)}"]
    launcher += [f"--nproc-per-node={RANKS_PER_HOST}", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    environment.pop("GLOO_SOCKET_IFNAME", None)
    agents = [
        subprocess.Popen([*host, *launcher, f"--node-rank={i}", *map(str, command)], env=environment)
        for i, host in enumerate(hosts)
    ]
    if any([agent.wait() for agent in agents]):
        sys.exit("error: torchrun failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file with the columns Label, I1 to I13 and C1 to C26")
    Shardwright.add_option(parser)
    options = parser.parse_args()
    shardwright = Shardwright.from_options(options)

    make_repeatable()
    trained = train_dlrm(options.data)
    expected = look_up(quantize(trained.model, trained.config, split=False), trained.config, trained.batch)
    sums = magnitudes(trained)
    ways = [("table_wise", [3]), ("column_wise", [2, 0, 1]), ("row_wise", [0, 1, 2, 3]), ("data_parallel", [1, 2])]
    mixed = {
        f"t_{column}": dict(zip(("sharding_type", "ranks"), ways[i % len(ways)], strict=True))
        for i, column in enumerate(SPARSE_COLUMNS)
    }

    lines = ["| Run | Largest difference from TorchRec, over all ranks | Result |", "|---|---|---|"]
    with tempfile.TemporaryDirectory() as scratch, two_hosts() as hosts:
        folder = Path(scratch)
        save_json(trained.config, folder / "config.json")
        save_json({"plan": {MODULE_PATH: mixed}}, folder / "plan.json")
        save_tensors(trained.model.state_dict(), folder / "weights")
        for rank in range(RANKS):
            save_batch(trained.batch, folder / f"batch{rank}")
        runs: dict[str, list[object]] = {
            "automatic plan, each rank reads": ["--local-world-size", RANKS_PER_HOST],
            "every sharding type, rank 3 sends": ["--plan", folder / "plan.json", "--source-rank", 3],
            "every sharding type, same batch": ["--plan", folder / "plan.json", "--serving", "same_batch"],
        }
        for i, (name, flags) in enumerate(runs.items()):
            files = ["--weights", folder / "weights", "--input", folder / "batch{rank}", "-o", folder / f"{i}-{{rank}}"]
            torchrun(hosts, [shardwright.binary, "run", folder / "config.json", *files, *flags])
            differences = [compare(load_file(folder / f"{i}-{rank}"), expected, sums) for rank in range(RANKS)]
            result = "match" if all(difference.matches for difference in differences) else "MISMATCH"
            lines.append(f"| {name} | {max(difference.largest for difference in differences):.2g} | {result} |")
    print("", *lines, sep="\n")
    if any("MISMATCH" in line for line in lines):
        sys.exit("error: outputs differ from TorchRec's")


if __name__ == "__main__":
    main()
