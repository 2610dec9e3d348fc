"""Finding plans, and checking them. Neither reads a weight, or needs PyTorch."""

from typing import Literal, Unpack

from shardwright import _native
from shardwright._calls import entry_point, interruptibly, warn
from shardwright._config import to_json
from shardwright._describe import Model, Options, describe, is_module, read_model
from shardwright._plan import AnyPlan, Plan, as_plan

CostModel = Literal["inference", "torchrec", "fleet"]


@entry_point
def plan(
    model: Model,
    *,
    torchrec_compatible: bool = False,
    pinned: "AnyPlan | None" = None,
    previous: "AnyPlan | None" = None,
    cost_model: CostModel = "inference",
    effort: float = 1,
    tolerance: float | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Finds a sharding plan, and proves how near the best it is. The same arguments give the same plan.

    Args:
        model: A TorchRec model, which may be on the meta device; a config; or a config's path.
        torchrec_compatible: Only consider plans that TorchRec executes correctly.
        pinned: A plan for some tables, which stay where it puts them.
        previous: The plan in use, of which as few bytes as possible should move. Its topology is the default.
        cost_model: Whose runtime to price: Shardwright's, or TorchRec's by its own estimators.
        effort: Search this many times as long.
        tolerance: The share of the best score that may be given up for fewer bytes and shards. By default 0.05, or
            0 under TorchRec's cost model.
        **options: Those of `describe`, such as `world_size`, `device_memory_size` and `constraints`.

    Raises:
        NoPlanError: Nothing fits. The message says what to change.
    """
    earlier = None if previous is None else as_plan(previous)
    config = to_json(describe(model, **options)) if earlier is None else _describe_over(earlier, model, options)
    scoring = {"cost_model": cost_model, "torchrec_compatible": torchrec_compatible}
    search = {"effort": effort, "pinned": None if pinned is None else as_plan(pinned).to_dict()}
    choice = {"tolerance": tolerance, "previous": None if earlier is None else earlier.to_dict()}
    text, certificate, notes, moved_bytes, best_score_ms = interruptibly(
        _native.find_plan, config, to_json(scoring | search | choice)
    )
    _warn(notes)
    return Plan(text, config, to_json(scoring | search), certificate, best_score_ms, moved_bytes)


@entry_point
def check_plan(
    model: Model, sharding_plan: AnyPlan, *, cost_model: CostModel = "inference", **options: Unpack[Options]
) -> Plan:
    """Validates and scores any plan, and returns it with every shard stated and with its report.

    What the model's config and the options do not state is as the plan's topology has it.

    Raises:
        InvalidInputError: The message lists every rule that the plan breaks.
    """
    supplied = as_plan(sharding_plan)
    if is_module(model):
        from shardwright._torch.survey import Survey

        model = Survey(model, supplied, options.get("modules")).description()
    return review(_describe_over(supplied, model, options), supplied, cost_model)


def review(config: str, supplied: Plan, cost_model: CostModel = "inference") -> Plan:
    """As `check_plan`, but it takes nothing from the plan's topology."""
    scoring = to_json({"cost_model": cost_model})
    checked = interruptibly(_native.CheckedPlan, config, to_json(supplied.to_dict()), scoring)
    _warn(checked.warnings())
    return Plan(interruptibly(checked.json), config, scoring)


def _describe_over(defaults: Plan, model: Model, options: Options) -> str:
    stated = defaults.to_dict()
    recorded = to_json({"plan": {}} | {key: stated[key] for key in ("topology", "batch_size") if key in stated})
    config = describe(read_model(model, options.get("modules"), recorded), **options)
    return interruptibly(_native.drop_other_device, to_json(config), recorded)


def _warn(notes: list[str]) -> None:
    for note in notes:
        warn(note)
