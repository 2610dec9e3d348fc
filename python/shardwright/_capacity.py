"""Sizing a fleet of servers."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Unpack

from shardwright import _native
from shardwright._calls import entry_point, interruptibly, warn
from shardwright._config import as_path, to_json
from shardwright._describe import Model, Options, describe
from shardwright._plan import Plan


@dataclass(frozen=True)
class Capacity:
    """The fewest machines that carry a load. `print` shows the summary."""

    world_size: int
    replicas: int
    machines: int
    threads: int
    p99_ms: float  # This and the next two are with the spare replicas lost.
    max_qps: float
    headroom: float
    plan: Plan  # It has the fleet's size, for `shardwright manifests`.
    _report: str = field(repr=False)
    _summary: str = field(repr=False)
    _page: str = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `shardwright capacity --json` prints."""
        report: dict[str, Any] = json.loads(self._report)
        return report

    def html(self) -> str:
        """A self-contained web page that plots machines against load and latency."""
        return self._page

    def __str__(self) -> str:
        return self._summary


@entry_point
def capacity(
    model: Model,
    *,
    qps: float,
    p99_ms: float,
    memory: int | str | None = None,
    cores: int | None = None,
    spare_replicas: int = 1,
    dense_ms: float | None = None,
    effort: float = 1,
    tolerance: float | None = None,
    **options: Unpack[Options],
) -> Capacity:
    """Finds the fewest machines that hold the model and carry the load.

    Args:
        model: As for `plan`, or a package's folder.
        qps: Queries a second. A query is one batch of `batch_size`.
        p99_ms: The 99th percentile to stay within.
        memory: Of a machine: bytes, or text such as "64GiB". By default the topology's.
        cores: Of a machine. By default this one's.
        spare_replicas: How many may be lost with the target still met.
        dense_ms: What a query's dense layers take on one core. By default a package's are timed here.
        effort: As for `plan`.
        tolerance: As for `plan`.
        **options: Those of `describe`. A `world_size` is kept, and otherwise the best is chosen.

    Raises:
        NoPlanError: No fleet meets the target. The message says what limits it.
    """
    package = None
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        package = as_path(model, "the package")
        model = os.path.join(package, "model.safetensors")
    if memory is not None:
        options["device_memory_size"] = memory
    config = to_json(describe(model, **options))
    question = {
        "qps": qps,
        "p99_ms": p99_ms,
        "cores": len(os.sched_getaffinity(0)) if cores is None else cores,
        "spare_replicas": spare_replicas,
        "world_size": options.get("world_size"),
        "dense_ms": dense_ms,
        "effort": effort,
        "tolerance": tolerance,
    }
    with _one_thread() if package is not None and dense_ms is None else contextlib.nullcontext():
        plan, report, summary, page = interruptibly(_native.find_capacity, config, to_json(question), package)
    figures = json.loads(report)
    for note in figures["warnings"]:
        warn(note)
    shown = ("world_size", "replicas", "machines", "threads", "p99_ms", "max_qps", "headroom")
    return Capacity(
        **{name: figures[name] for name in shown}, plan=Plan(plan), _report=report, _summary=summary, _page=page
    )


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """The server gives each query one for its dense layers."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
