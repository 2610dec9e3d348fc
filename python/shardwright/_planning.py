"""Finding plans, and checking them. Neither reads a weight, or needs PyTorch."""

from typing import Literal, Unpack

from shardwright import _native
from shardwright._calls import entry_point, interruptibly, warn
from shardwright._config import to_json
from shardwright._describe import Model, Options, describe, is_module
from shardwright._plan import AnyPlan, Plan, as_plan

CostModel = Literal["inference", "torchrec"]


@entry_point
def plan(
    model: Model,
    *,
    torchrec_compatible: bool = False,
    pinned: "AnyPlan | None" = None,
    cost_model: CostModel = "inference",
    effort: float = 1,
    **options: Unpack[Options],
) -> Plan:
    """Finds a sharding plan, and proves how near the best it is. The same arguments give the same plan.

    Args:
        model: A TorchRec model, which may be on the meta device; a config; or a config's path.
        torchrec_compatible: Only consider plans that TorchRec executes correctly.
        pinned: A plan for some tables, which stay where it puts them.
        cost_model: Whose runtime to price: Shardwright's, or TorchRec's by its own estimators.
        effort: Search this many times as long.
        **options: Those of `describe`, such as `world_size`, `device_memory_size` and `constraints`.

    Raises:
        NoPlanError: Nothing fits. The message says what to change.
    """
    config = to_json(describe(model, **options))
    scoring = {"cost_model": cost_model, "torchrec_compatible": torchrec_compatible}
    search = {"effort": effort, "pinned": None if pinned is None else as_plan(pinned).to_dict()}
    text, certificate, notes = interruptibly(_native.find_plan, config, to_json(scoring | search))
    _warn(notes)
    return Plan(text, config, to_json(scoring), certificate)


@entry_point
def check_plan(
    model: Model, sharding_plan: AnyPlan, *, cost_model: CostModel = "inference", **options: Unpack[Options]
) -> Plan:
    """Validates and scores any plan, and returns it with every shard stated and with its report.

    Raises:
        InvalidInputError: The message lists every rule that the plan breaks.
    """
    supplied = as_plan(sharding_plan)
    if is_module(model):
        from shardwright._torch.survey import Survey

        model = Survey(model, supplied, options.get("modules")).description()
    config, scoring = to_json(describe(model, **options)), to_json({"cost_model": cost_model})
    checked = interruptibly(_native.CheckedPlan, config, to_json(supplied.to_dict()), scoring)
    _warn(checked.warnings())
    return Plan(interruptibly(checked.json), config, scoring)


def _warn(notes: list[str]) -> None:
    for note in notes:
        warn(note)
