"""A sharding plan, and its reports."""

import html
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from shardwright import _native
from shardwright._calls import entry_point, interruptibly
from shardwright._config import Config, Path, as_path, to_json
from shardwright._errors import InvalidInputError
from shardwright._shards import Shard, TableSharding

if TYPE_CHECKING:
    from torchrec.distributed.types import ShardingPlan

AnyPlan: TypeAlias = "Plan | ShardingPlan | Mapping[str, Any] | Path"


@dataclass(frozen=True, repr=False)
class Plan:
    """Where every table's shards lie. `plan`, `check_plan` and `shard_quant_model` make them.

    A plan from one of those knows its model: `print` shows its report, and so does a notebook.
    """

    _text: str
    _config: str | None = None
    _options: str = "{}"
    _certificate: str = ""
    _best_score_ms: float | None = None
    moved_bytes: int | None = None  # That ranks must load, if it was planned from a previous plan.

    @classmethod
    @entry_point
    def load(cls, path: Path) -> Self:
        """Reads a plan file: Shardwright's, TorchRec's, or one written by hand."""
        return cls(interruptibly(_native.read_plan, as_path(path, "the plan")))

    @classmethod
    @entry_point
    def from_dict(cls, plan: Mapping[str, Any]) -> Self:
        """From what a plan file holds."""
        return cls(interruptibly(_native.normalize_plan, to_json(plan)))

    @classmethod
    def from_torchrec(cls, plan: "ShardingPlan") -> Self:
        from shardwright._torch.plans import from_torchrec

        return cls.from_dict(from_torchrec(plan))

    @entry_point
    def save(self, path: Path) -> None:
        """Writes a plan file, whole or not at all."""
        interruptibly(_native.write_text, as_path(path, "the file"), self._text)

    def to_dict(self) -> dict[str, Any]:
        plan: dict[str, Any] = json.loads(self._text)
        return plan

    def to_torchrec(self) -> "ShardingPlan":
        """The plan for TorchRec's `shard_quant_model`. Refuses one that TorchRec would fail on, or get wrong."""
        from shardwright._torch.plans import to_torchrec

        try:
            interruptibly(_native.CheckedPlan, self._known_config(), self._text, to_json({"torchrec_compatible": True}))
        except InvalidInputError as error:
            if self._config is not None:
                error.add_note("shardwright.plan(..., torchrec_compatible=True) makes plans that TorchRec can execute.")
            raise
        return to_torchrec(self.plan)

    @cached_property
    def plan(self) -> dict[str, dict[str, TableSharding]]:
        """By module path and then table, as in TorchRec. Changing it does not change the plan: use `from_dict`."""
        return {
            path: {name: _table_sharding(table) for name, table in tables.items()}
            for path, tables in self.to_dict()["plan"].items()
        }

    def get_plan_for_module(self, module_path: str) -> dict[str, TableSharding] | None:
        return self.plan.get(module_path)

    @property
    def world_size(self) -> int | None:
        """None if a plan from elsewhere does not state it."""
        size: int | None = self.to_dict().get("world_size")
        return size

    @property
    def estimate(self) -> dict[str, Any] | None:
        """`score_ms`, `lower_bound_ms`, `predicted_ms`, and `ranks` with each one's `time_ms` and `bytes`."""
        estimate: dict[str, Any] | None = self.to_dict().get("estimate")
        return estimate

    @entry_point
    def report(self) -> str:
        """Where time and memory go, as `shardwright explain` prints it."""
        return self._report

    @cached_property
    def _report(self) -> str:
        text = interruptibly(self._checked().text) + self._certificate
        if self._best_score_ms is None:
            return text
        planned = self._known_config(), self._text, self._options, self._best_score_ms
        return text + interruptibly(_native.ranks_worth_using, *planned)

    @entry_point
    def html(self) -> str:
        """The report as a self-contained web page."""
        return interruptibly(self._checked().html)

    def __str__(self) -> str:
        return self._text if self._config is None else self.report()

    def __repr__(self) -> str:
        tables = sum(map(len, self.plan.values()))
        return f"<shardwright.Plan tables={tables} world_size={self.world_size}>"

    def _repr_html_(self) -> str | None:
        if self._config is None:
            return None
        # The frame keeps the page's styles and script apart from the notebook's.
        style = "width: 100%; height: 640px; border: 0; resize: vertical"
        page = html.escape(self.html())
        return f'<iframe title="Sharding plan" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def _known_config(self) -> str:
        if self._config is None:
            raise InvalidInputError("this plan does not know its model; use shardwright.check_plan(model, plan)")
        return self._config

    def _checked(self) -> _native.CheckedPlan:
        return interruptibly(_native.CheckedPlan, self._known_config(), self._text, self._options)


def _table_sharding(table: Config) -> TableSharding:
    shards = [
        Shard(
            tuple(shard["shard_offsets"]),
            tuple(shard["shard_sizes"]),
            shard.get("placement", ""),
            shard.get("spill", table.get("spill", "none")),
            shard.get("cache_bytes", table.get("cache_bytes", 0)),
        )
        for shard in table.get("shards", [])
    ]
    return TableSharding(table["sharding_type"], table["ranks"], shards)


def as_plan(plan: AnyPlan) -> Plan:
    if isinstance(plan, Plan):
        return plan
    if isinstance(plan, str | os.PathLike):
        return Plan.load(plan)
    if isinstance(plan, Mapping):
        return Plan.from_dict(plan)
    if hasattr(plan, "get_plan_for_module"):
        return Plan.from_torchrec(plan)
    raise InvalidInputError(
        f"the plan is a {type(plan).__name__}, but must be a Plan, TorchRec's ShardingPlan, a dict or a file's path"
    )
