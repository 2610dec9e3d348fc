"""Moves the engine's GPU memory over an NCCL group of the model's own.

NCCL has no tags, so on the caller's group their messages could match ours. And that group's watchdog would end the
process at a failure, where we promise an error.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.dlpack import to_dlpack

from shardwright._errors import UnavailableError
from shardwright._torch.transport import Piece, Transport, time_left

# NCCL's wait() sleeps a millisecond between looks, which is longer than most exchanges take.
_POLL_SECONDS = 0.01


class NcclTransport(Transport):
    """Talks to nobody until its first exchange. `keys` is a store that no other group has used."""

    cuda_index: int

    def __init__(self, keys: "dist.Store", rank: int, world_size: int, gpu: int, timeout: timedelta) -> None:
        if not 0 <= gpu < torch.cuda.device_count():
            raise UnavailableError(
                f"rank {rank} is to use cuda:{gpu}, but PyTorch sees {torch.cuda.device_count()} GPUs; NCCL needs a "
                "GPU for each process"
            )
        with _without_watchdog():
            super().__init__(dist.ProcessGroupNCCL(dist.PrefixStore("nccl", keys), rank, world_size, timeout))
        self.cuda_index = gpu
        self._closer = _Closer(self._backend)
        weakref.finalize(self, self._closer.close_within, timeout)

    def give_up(self) -> None:
        self._closer.is_aborted = True
        self._backend.abort()

    def allocate(self, size_bytes: int) -> object:
        memory = torch.empty(size_bytes, dtype=torch.uint8, device=torch.device("cuda", self.cuda_index))
        self._wait_for_stream()  # The allocator may hand out a block that the stream is still using.
        return to_dlpack(memory)

    def copy(self, source: object, target: object) -> None:
        torch.from_dlpack(target).copy_(torch.from_dlpack(source))
        self._wait_for_stream()

    def _move(self, pieces: list[Piece], deadline: float) -> None:
        with torch.cuda.device(self.cuda_index):
            # NCCL would run a lone send to its end before it starts the next call, and deadlock.
            self._backend._start_coalescing()
            try:
                for start, peer, tensor in pieces:
                    start([tensor], peer, 0)
            finally:  # NCCL keeps a thread's batch open until it is ended.
                work = self._backend._end_coalescing()
            impatient = min(deadline, time.monotonic() + _POLL_SECONDS)
            while not work.is_completed() and time.monotonic() < impatient:
                os.sched_yield()
            work.wait(time_left(deadline))

    def _wait_for_stream(self) -> None:
        torch.cuda.current_stream(self.cuda_index).synchronize()


@contextlib.contextmanager
def _without_watchdog() -> Iterator[None]:
    """c10d takes this only from the environment, and reads it in a group's constructor."""
    name = "TORCH_NCCL_BLOCKING_WAIT"
    before = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class _Closer:
    """Closing NCCL in good order waits for the other ranks of the host, however long they take.

    So a thread does it. That thread is started here, since none can be once the interpreter is ending.
    """

    def __init__(self, backend: Any) -> None:
        self.is_aborted = False
        self._wanted = threading.Event()
        self._thread = threading.Thread(target=self._close, args=(backend,), daemon=True)
        self._thread.start()

    def close_within(self, timeout: timedelta) -> None:
        self._wanted.set()
        self._thread.join(timeout.total_seconds())

    def _close(self, backend: Any) -> None:
        self._wanted.wait()
        if not self.is_aborted:
            backend.shutdown()
