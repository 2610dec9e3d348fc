"""Moves the engine's messages over torch.distributed. comm/transport.h has the contract."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

# A back end's `recv` or `send`, the other rank, and the bytes.
Piece = tuple[Callable[[list[torch.Tensor], int, int], Any], int, torch.Tensor]


class Transport(ABC):
    cuda_index: int | None = None

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.rank: int = backend.rank()
        self.world_size: int = backend.size()
        self._awaited = "a rank"

    def exchange(self, send: list[object], receive: list[object], seconds: float) -> str | None:
        """Pieces are None where they are empty. Returns what went wrong, if anything.

        An exception's traceback would keep unfinished operations, and so the engine's buffers, in use.
        """
        deadline = time.monotonic() + seconds
        try:
            pieces = [
                (start, peer, torch.from_dlpack(piece))
                for start, side in ((self._backend.recv, receive), (self._backend.send, send))
                for peer, piece in enumerate(side)
                if piece is not None
            ]
            self._move(pieces, deadline)
        except (RuntimeError, ValueError) as error:
            if time.monotonic() >= deadline:
                return f"{self._awaited} did not answer"
            gist = re.sub(r"^\[.*?\] |\. This is typically.*", "", str(error).partition("\n")[0])
            return f"lost contact with {self._awaited} ({gist})"
        return None

    @abstractmethod
    def give_up(self) -> None: ...

    @abstractmethod
    def _move(self, pieces: list[Piece], deadline: float) -> None: ...


def time_left(deadline: float) -> timedelta:
    """Never 0, which c10d takes for "no limit"."""
    return timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.001)


class HostTransport(Transport):
    """Over Gloo, or a caller's group that has it."""

    _TAG = 0x5357  # Keeps these messages apart from the caller's own.

    def give_up(self) -> None:
        """Closing Gloo waits for nobody."""

    def _move(self, pieces: list[Piece], deadline: float) -> None:
        works = []
        try:
            for start, peer, tensor in pieces:
                self._awaited = f"rank {peer}"
                works.append(start([tensor], peer, self._TAG))
            for index, (_, peer, _) in enumerate(pieces):
                self._awaited = f"rank {peer}"
                works[index].wait(time_left(deadline))
        finally:
            works.clear()  # Dropping an operation withdraws its buffer.
