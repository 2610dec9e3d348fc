"""What sharding does differently when each rank is a process."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwright import _native
from shardwright._calls import interruptibly
from shardwright._config import Config, list_tables, to_json
from shardwright._errors import Error, InvalidInputError
from shardwright._torch.file_options import FileOptions
from shardwright._torch.gpus import Gpu, find_gpu, share_memory
from shardwright._torch.nccl import NcclTransport
from shardwright._torch.transport import HostTransport


class Ranks:
    """Without a group, this process holds every rank. In a group, every rank must make one."""

    def __init__(self, group: "dist.ProcessGroup | None", source_rank: int | None, gpus: Sequence[int] | None) -> None:
        if group is None and source_rank is not None:
            raise InvalidInputError("source_rank needs a process_group")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InvalidInputError(f"process_group is {group!r}, but must be a ProcessGroup that has this process")
        if group is not None and source_rank not in (None, *range(group.size())):
            raise InvalidInputError(f"source_rank is {source_rank}, but the ranks are 0 to {group.size() - 1}")
        self._group, self._source_rank = group, source_rank
        self.reads_weights = group is None or source_rank in (None, group.rank())
        self._named_gpus = gpus
        self._group_gpus: list[Gpu | None] = [None]
        self._own_gpu: int | None = None
        # Hosts may differ in size, but all ranks must plan alike.
        self._ranks_on_host = None if group is None else self._gather(_native.launcher_ranks_on_host(group.size()))[0]
        if group is not None and _backends(group).get("cuda", "gloo") != "gloo" and torch.cuda.is_available():
            self._own_gpu = gpus[group.rank() % len(gpus)] if gpus else torch.cuda.current_device()
            each = self._gather((find_gpu(self._own_gpu), secrets.token_hex(16)))
            self._group_gpus = [gpu for gpu, _ in each]
            self._nccl_prefix = f"shardwright/{each[0][1]}"  # The store may outlive restarts, so a count would not do.

    def gpu_memory(self, world_size: int) -> list[int] | None:
        """What each rank may take of its GPU. None if one has no GPU."""
        gpus = self._gpus(world_size)
        return None if gpus is None else share_memory(gpus)

    def default_device(self, world_size: int) -> str:
        """Ranks share a GPU only if the caller has said so."""
        gpus = self._gpus(world_size)
        return "cuda" if gpus is not None and (self._named_gpus or len(set(gpus)) == len(gpus)) else "cpu"

    def _gpus(self, world_size: int) -> list[Gpu] | None:
        if self._group is None:
            named = self._named_gpus
            gpus = [find_gpu(named[rank % len(named)] if named else rank) for rank in range(world_size)]
        else:
            gpus = self._group_gpus
        return None if None in gpus else [gpu for gpu in gpus if gpu is not None]

    def complete(self, topology: Config) -> Config:
        if self._group is None:
            return topology
        size = self._group.size()
        if topology.get("world_size", size) != size:
            raise InvalidInputError(f"world_size is {topology['world_size']}, but the process group's size is {size}")
        hosts = {} if self._ranks_on_host is None else {"local_world_size": self._ranks_on_host}
        return {"world_size": size, "serving": "per_rank"} | hosts | topology

    def runtime_options(self, threads: int, bad_ids: str, defer_errors: bool, files: FileOptions | None = None) -> str:
        own = {"gpus": self._named_gpus, "source_rank": self._source_rank} | (files or FileOptions()).as_fields()
        return to_json({"threads": threads, "bad_ids": bad_ids, "defer_errors": defer_errors} | own)

    def runtime(self, options: str, timeout: timedelta) -> _native.Runtime:
        if not isinstance(timeout, timedelta):
            raise InvalidInputError(f"timeout is {timeout!r}, but must be a datetime.timedelta")
        return _native.Runtime(options, None if self._group is None else self._over(self._group, timeout))

    def _over(self, group: "dist.ProcessGroup", timeout: timedelta) -> _native.ProcessGroup:
        cpu = HostTransport(group) if "cpu" in _backends(group) else None
        if (gpu := self._own_gpu) is None:
            if cpu is None:
                raise InvalidInputError(
                    f"the process group has {_backends(group)}, but needs a back end for the cpu, or NCCL"
                )
            return _native.ProcessGroup(cpu, None, timeout.total_seconds())
        keys = dist.PrefixStore(self._nccl_prefix, group.get_group_store())
        return _native.ProcessGroup(
            cpu, lambda _: NcclTransport(keys, group.rank(), group.size(), gpu, timeout), timeout.total_seconds()
        )

    @contextlib.contextmanager
    def agreeing(self) -> Iterator[None]:
        """If the block raises on any rank, it does on all. A slow rank is waited for as long as the group allows."""
        try:
            yield
        except Exception as error:
            self._gather((type(error) if isinstance(error, Error) else Error, str(error)))
            raise
        for rank, failure in enumerate(self._gather(None)):
            if failure is not None:
                kind, message = failure
                raise kind(f"rank {rank}: {message}")

    def take_types_from_source(self, config: Config) -> None:
        """The source's tables may be quantized already, which the other ranks cannot see."""
        if self._source_rank is not None:
            own = {(path, table["name"]): table.get("data_type") for path, table in list_tables(config)}
            types = self._gather(own)[self._source_rank]
            for path, table in list_tables(config):
                if stated := types.get((path, table["name"])):
                    table["data_type"] = stated

    def _gather(self, own: object) -> list[Any]:
        if self._group is None:
            return [own]
        each: list[Any] = [None] * self._group.size()
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # Each thread has its own.

        def gather() -> None:
            with torch.cuda.device(gpu):
                dist.all_gather_object(each, own, self._group)

        interruptibly(gather)
        return each


def _backends(group: "dist.ProcessGroup") -> dict[str, str]:
    """By device type. PyTorch lists Gloo for CUDA too, but Gloo cannot send device memory."""
    return {device: name for device, _, name in (p.partition(":") for p in dist.get_backend_config(group).split(","))}
