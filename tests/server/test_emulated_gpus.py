"""The server with --device cuda, on emulated GPUs."""

import os
import shlex

from tests.server.tables import served_state, write_update, write_version
from tools.interop.server import Server, wait_for


def test_alone_and_in_a_fleet(serve, run, root, command, folder, plan):
    target = "tests/cuda/rehearsal:shardwright-serve"
    run(root / "tools/bazel", "build", *shlex.split(os.environ.get("SHARDWRIGHT_BAZEL_FLAGS", "")), "//" + target)
    flags = [folder, "--plan", plan, "--device", "cuda", "--poll-seconds", 0.05]

    def on_gpus(*more):
        return Server(root / "bazel-bin" / target.replace(":", "/"), *flags, *more)

    with on_gpus() as alone, on_gpus("--rank", 0) as zero, on_gpus("--rank", 1) as one:
        front = serve(*flags, f"--shard=0={zero.grpc}", f"--shard=1={one.grpc}")  # It needs no GPU.
        wait_for(front.is_ready)
        write_update(folder, 1, 1)
        wait_for(lambda: served_state(alone) == served_state(front) == (1, 1))
        write_version(command, folder, 2)
        wait_for(lambda: served_state(alone) == served_state(front) == (2, 0))
