"""The steps of comm/joining.h that need PyTorch, by which the `shardwright` command becomes a rank of a group."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from shardwright._errors import UnavailableError
from shardwright._torch.nccl import NcclTransport
from shardwright._torch.transport import HostTransport


class Join:
    def __init__(self, rank: int, world_size: int, timeout_seconds: float) -> None:
        self._rank, self._world_size, self._timeout = rank, world_size, timedelta(seconds=timeout_seconds)

    def open_store(self, host: str, port: int, is_server: bool, listening_socket: int | None) -> None:
        self._store = dist.TCPStore(
            host, port, None, is_server, self._timeout, wait_for_workers=False, master_listen_fd=listening_socket
        )

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def increment(self, key: str) -> int:
        return int(self._store.add(key, 1))

    def connect(self, prefix: str, interface: str, address: str) -> HostTransport:
        self._keys = dist.PrefixStore(prefix, self._store)
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(address)]
        options._timeout = self._timeout
        options._threads = 1  # They run c10d's collectives, which the transport does not use.
        with _without_standard_output():  # Gloo greets on it.
            return HostTransport(gloo(self._keys, self._rank, self._world_size, options))

    def make_cuda(self, gpu: int) -> NcclTransport:
        if not dist.is_nccl_available():
            raise UnavailableError("this PyTorch has no NCCL, which a process for each GPU needs")
        return NcclTransport(self._keys, self._rank, self._world_size, gpu, self._timeout)


@contextlib.contextmanager
def _without_standard_output() -> Iterator[None]:
    with open(os.dup(1), "wb") as kept, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 1)
