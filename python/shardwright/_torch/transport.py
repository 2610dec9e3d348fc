"""Moves the engine's messages over a torch.distributed group. comm/transport.h has the contract."""

import atexit
import re
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.dlpack import to_dlpack

from shardwright import _native
from shardwright._errors import InvalidInputError

_TAG = 0x5357  # Keeps these messages apart from the caller's own.

# The engine's own threads must not call into an interpreter that is shutting down.
atexit.register(_native.close_transports)


def _backends(group: "dist.ProcessGroup") -> dict[str, str]:
    """By device type."""
    return {device: name for device, _, name in (p.partition(":") for p in dist.get_backend_config(group).split(","))}


def moves_gpu_memory(group: "dist.ProcessGroup") -> bool:
    """PyTorch lists Gloo for CUDA too, but Gloo cannot send device memory."""
    return _backends(group).get("cuda", "gloo") != "gloo" and bool(torch.cuda.is_available())


def over_group(group: "dist.ProcessGroup", timeout: timedelta, gpu: int | None) -> _native.ProcessGroup:
    """`gpu` is this rank's, if the group moves GPU memory."""
    transports = [_Transport(group, None)] if "cpu" in _backends(group) else []
    if gpu is not None:
        transports.append(_Transport(group, gpu))
    if not transports:
        raise InvalidInputError(f"the process group has {_backends(group)}, but needs a back end for the cpu, or NCCL")
    return _native.ProcessGroup(transports, timeout.total_seconds())


class _Transport:
    def __init__(self, group: "dist.ProcessGroup", cuda_index: int | None) -> None:
        self._group = group
        self.rank: int = group.rank()
        self.world_size: int = group.size()
        self.cuda_index = cuda_index

    def exchange(self, send: list[object], receive: list[object], seconds: float) -> str | None:
        """Pieces are None where they are empty. Returns what went wrong, if anything.

        An exception's traceback would keep unfinished operations, and so the engine's buffers, in use.
        """
        deadline = time.monotonic() + seconds
        works: list[tuple[str, Any]] = []
        who = "a rank"
        try:
            pieces = [
                (operation, peer, torch.from_dlpack(piece))
                for operation, side in ((dist.irecv, receive), (dist.isend, send))
                for peer, piece in enumerate(side)
                if piece is not None
            ]
            if self.cuda_index is None:
                for operation, peer, tensor in pieces:
                    who = f"rank {peer}"
                    start = self._group.recv if operation is dist.irecv else self._group.send
                    works.append((who, start([tensor], peer, _TAG)))
            else:  # NCCL would run a lone send to its end before it starts the next call, and deadlock.
                batch = [dist.P2POp(op, tensor, group=self._group, group_peer=peer) for op, peer, tensor in pieces]
                with torch.cuda.device(self.cuda_index):
                    works.extend((who, work) for work in dist.batch_isend_irecv(batch))
            for index in range(len(works)):
                who = works[index][0]
                works[index][1].wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.001))
            self._wait_for_stream()
        except (RuntimeError, ValueError) as error:
            if time.monotonic() >= deadline:
                return f"{who} did not answer"
            gist = re.sub(r"^\[.*?\] |\. This is typically.*", "", str(error).partition("\n")[0])
            return f"lost contact with {who} ({gist})"
        finally:
            works.clear()  # Dropping an operation withdraws its buffer.
        return None

    def allocate(self, size_bytes: int) -> object:
        memory = torch.empty(size_bytes, dtype=torch.uint8, device=f"cuda:{self.cuda_index}")
        self._wait_for_stream()  # The allocator may hand out a block that the stream is still using.
        return to_dlpack(memory)

    def copy(self, source: object, target: object) -> None:
        torch.from_dlpack(target).copy_(torch.from_dlpack(source))
        self._wait_for_stream()

    def _wait_for_stream(self) -> None:
        if self.cuda_index is not None:
            torch.cuda.current_stream(self.cuda_index).synchronize()
