"""What users hang on a collection. It goes to the module that replaces it, or the call is refused."""

import copy
import weakref
from typing import Any, NoReturn

import torch

from shardwright._calls import warn
from shardwright._errors import InvalidInputError
from shardwright._torch.kinds import Base
from shardwright._torch.pinned_calls import is_pinning_hook

# The replacement shares these dicts, so that a handle still removes its hook.
_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_load_state_dict_post_hooks",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
)
_OPTIONAL_METHODS = ("get_extra_state", "set_extra_state")


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Of the user's."""
    return not all(map(is_pinning_hook, [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]))


def has_own_forward(module: torch.nn.Module, base: Any) -> bool:
    overridden = (getattr(type(module), name) is not getattr(base, name) for name in ("forward", "__call__"))
    return "forward" in vars(module) or any(overridden)


def has_attachments(module: torch.nn.Module, base: Base) -> bool:
    """Whether it computes or holds more than TorchRec's class does."""
    held = {*module._parameters, *module._buffers, *module._modules}
    return has_forward_hooks(module) or has_own_forward(module, base.type) or not held <= base.own_names


def refuse_altered_table(table: Any, mode: str | None, label: str, is_plain: bool) -> None:
    """`table` is an nn.EmbeddingBag with that mode, or without one an nn.Embedding. A plain one is in no collection."""

    def refuse(what: str, remedy: str) -> NoReturn:
        raise InvalidInputError(f"{label} {what}, which Shardwright does not apply; {remedy}")

    base = torch.nn.Embedding if mode is None else torch.nn.EmbeddingBag
    if not isinstance(table, base) or has_own_forward(table, base):
        refuse(f"is a {type(table).__name__} with its own forward()", f"make it a plain nn.{base.__name__}")
    if torch.nn.utils.parametrize.is_parametrized(table):
        refuse("has a parametrization", "fold it in with torch.nn.utils.parametrize.remove_parametrizations")
    if any(name.startswith("weight_") for name in table._parameters):
        refuse("computes its weight in a hook, as weight_norm and prune do", "fold it in with their remove function")
    if table.max_norm is not None:
        refuse(f"has max_norm={table.max_norm}", "renormalize its rows once with weight.renorm_, and unset max_norm")
    if mode is None or is_plain:  # padding_idx only changes gradients, or the sharded module applies it.
        return
    if table.mode != mode or not table.include_last_offset:
        refuse("has another mode or include_last_offset than its config gives it", "state the pooling in the config")
    if (index := table.padding_idx) is not None and (
        mode != "sum" or table.weight.is_meta or table.weight[index].any()
    ):
        remedy = "set that row to zero" if mode == "sum" else "leave that id out of the batches"
        refuse(f"has padding_idx={index}", f"{remedy}, and unset padding_idx")


def with_methods_of(old: type[Any], base: Any, sharded: type[Any]) -> type[Any]:
    """`sharded`, or a subclass of it that also has what the user's subclass of `base` adds."""
    members = {
        name: member
        for parent in reversed(old.__mro__)
        if parent not in base.__mro__
        for name, member in vars(parent).items()
        if name in _OPTIONAL_METHODS or not (name.startswith("__") or hasattr(sharded, name) or hasattr(base, name))
    }
    if not members:
        return sharded
    members.setdefault("_made_from", (old, base, sharded))
    return type(sharded)(sharded.__name__, (sharded,), members)  # type: ignore[misc, no-any-return, unused-ignore]


def new_with_methods_of(old: type[Any], base: Any, sharded: type[Any]) -> Any:
    """Pickles name this function, since such a subclass has no name of its own."""
    return object.__new__(with_methods_of(old, base, sharded))


def carry_over(old: Any, new: Any, own_names: frozenset[str], sharded: type[Any], label: str) -> None:
    """Gives `new` the hooks of `old`, and its attributes, tensors and children other than `own_names`."""
    for name in _HOOKS:
        vars(new)[name] = vars(old)[name]
    for key, hook in old._load_state_dict_pre_hooks.items():
        hook = new._load_state_dict_pre_hooks[key] = copy.copy(hook)
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(new)
    new._non_persistent_buffers_set |= old._non_persistent_buffers_set
    taken = {*vars(new), *dir(sharded)}
    for holder in ("__dict__", "_parameters", "_buffers", "_modules"):
        for name, value in getattr(old, holder).items():
            if name in own_names or name == "_compiled_call_impl":  # That is bound to the old module.
                continue
            if name in taken:
                warn(f"the attribute {name!r} of {label} is left behind, since the sharded module has its own")
            else:
                getattr(new, holder)[name] = value
