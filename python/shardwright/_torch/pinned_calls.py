"""Hooks that make one call of a model see one version of its weights."""

import weakref
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

from shardwright._torch.shared_engine import SharedEngine


class PinnedCalls:
    """Only the model's hooks refer to it. So it is copied and pickled with the model, and ties the copies together."""

    def __init__(self, model: torch.nn.Module, shared: SharedEngine | None) -> None:
        self._model = weakref.ref(model)
        # A collection may be sharded again by itself, which must free the old tables.
        self._shared = None if shared is None else weakref.ref(shared)
        if shared is not None:
            shared.model = model

    def __reduce__(self) -> tuple[type["PinnedCalls"], tuple[object, object]]:
        return PinnedCalls, (self._model(), self._shared and self._shared())

    def before(self, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and (shared := self._shared and self._shared()):
            shared.versions.pin(self)

    def after(self, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and (shared := self._shared and self._shared()):
            shared.versions.unpin(self)


# Around a compiled forward, the hooks then run as they are. Inside a larger graph they do nothing.
skip_code(PinnedCalls.before.__code__)
skip_code(PinnedCalls.after.__code__)


def is_pinning_hook(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), PinnedCalls)


def pin_during_calls(model: torch.nn.Module, shared: SharedEngine) -> None:
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for key in [key for key, hook in hooks.items() if is_pinning_hook(hook)]:  # Of an earlier sharding.
            del hooks[key]
            model._forward_hooks_always_called.pop(key, None)
    calls = PinnedCalls(model, shared)
    model.register_forward_pre_hook(calls.before, prepend=True)
    model.register_forward_hook(calls.after, always_call=True)
