"""What sharding does differently when each rank is a process."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwright import _native
from shardwright._config import Config, list_tables, to_json
from shardwright._errors import Error, InvalidInputError
from shardwright._torch.transport import moves_gpu_memory, over_group


class Ranks:
    """Without a group, this process holds every rank."""

    def __init__(self, group: "dist.ProcessGroup | None", source_rank: int | None) -> None:
        if group is None and source_rank is not None:
            raise InvalidInputError("source_rank needs a process_group")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InvalidInputError(f"process_group is {group!r}, but must be a ProcessGroup that has this process")
        if group is not None and source_rank not in (None, *range(group.size())):
            raise InvalidInputError(f"source_rank is {source_rank}, but the ranks are 0 to {group.size() - 1}")
        self._group, self._source_rank = group, source_rank
        self.reads_weights = group is None or source_rank in (None, group.rank())

    def can_use_gpus(self) -> bool:
        if _native.gpu_count() == 0 or not torch.cuda.is_available():
            return False
        return self._group is None or moves_gpu_memory(self._group)

    def complete(self, topology: Config) -> Config:
        if self._group is None:
            return topology
        size = self._group.size()
        if topology.get("world_size", size) != size:
            raise InvalidInputError(f"world_size is {topology['world_size']}, but the process group's size is {size}")
        return {"world_size": size, "serving": "per_rank"} | topology

    def runtime(self, threads: int, bad_ids: str, gpus: Sequence[int] | None, timeout: timedelta) -> _native.Runtime:
        if not isinstance(timeout, timedelta):
            raise InvalidInputError(f"timeout is {timeout!r}, but must be a datetime.timedelta")
        options = to_json({"threads": threads, "bad_ids": bad_ids, "gpus": gpus, "source_rank": self._source_rank})
        if self._group is None:
            return _native.Runtime(options, None)
        gpu = None
        if moves_gpu_memory(self._group):
            gpu = gpus[self._group.rank() % len(gpus)] if gpus else torch.cuda.current_device()
        return _native.Runtime(options, over_group(self._group, timeout, gpu))

    def if_alone(self, runtime: _native.Runtime) -> _native.Runtime | None:
        return runtime if self._group is None else None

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
        dist.all_gather_object(each, own, self._group)
        return each
