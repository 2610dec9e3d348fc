"""Changes a model's tables and its PyTorch layers as one version.

The engine commits a change only while no thread has pinned the weights. So the layers can follow afterwards, provided
that every thread which pins first checks whether they still have to.
"""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from shardwright import _native
from shardwright._calls import Result, interruptibly

# Held while layers are written. A fork waits for it. A signal's handler may call the model meanwhile.
_WRITING = threading.RLock()
_instances: "weakref.WeakSet[Versions]" = weakref.WeakSet()


@dataclass(frozen=True)
class _LayerChange:
    after_version: int  # It is due once the engine has a later one.
    write: Callable[[], None]


class _Held(threading.local):
    owner: object = None
    snapshot: _native.Snapshot | None = None


class Versions:
    """One for each engine. Any thread may call."""

    def __init__(self, live: _native.LiveModel, is_spread: bool) -> None:
        self._live, self._is_spread = live, is_spread
        self._held = _Held()
        self._changing = threading.Lock()
        self._pending: _LayerChange | None = None
        _instances.add(self)

    def pin(self, owner: object) -> None:
        """Until this thread calls `unpin(owner)`. It does nothing if the thread has a pin already."""
        held = self._held
        if held.owner is None:
            snapshot = self._live.pin()
            if self._pending is not None:
                self._catch_up()
            held.owner, held.snapshot = owner, snapshot

    def unpin(self, owner: object) -> None:
        held = self._held
        if held.owner is owner:
            held.owner = held.snapshot = None

    def change(self, in_engine: Callable[[], Result], in_layers: Callable[[], None] | None) -> Result:
        """A thread's own pin does not hold its change back, since it would wait for itself."""

        def both() -> Result:
            with self._changing:
                self._catch_up()
                self._pending = None if in_layers is None else _LayerChange(self._live.version(), in_layers)
                try:
                    result = in_engine()
                except BaseException:
                    self._pending = None
                    raise
                self._catch_up()
                return result

        owner = self._held.owner
        self.unpin(owner)
        try:
            return interruptibly(in_engine if self._is_spread else both)
        finally:
            if owner is not None:
                self.pin(owner)

    def _catch_up(self) -> None:
        """If the writing raises, it stays due. Requests then fail, rather than see half a version."""
        with _WRITING:
            if (pending := self._pending) is not None and self._live.version() > pending.after_version:
                pending.write()
                self._pending = None


def _after_fork_in_child() -> None:
    _WRITING.release()
    for versions in _instances:
        versions._changing = threading.Lock()


os.register_at_fork(before=_WRITING.acquire, after_in_parent=_WRITING.release, after_in_child=_after_fork_in_child)
