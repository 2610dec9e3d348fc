"""What every public function does about Ctrl-C, lack of memory, and an interpreter that ends during the call."""

import atexit
import functools
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from shardwright import _native
from shardwright._errors import Error, OutOfMemoryError, UnavailableError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# How long an interrupted call is waited for. Only one that is stuck, on another rank or a disk, takes longer.
_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.02

_calls: set[object] = set()  # One for each call under way. That of an interruptible call is its Interrupt.
_is_exiting = False


def entry_point(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For public functions. Once the interpreter is ending, a daemon thread that calls one ends quietly."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        _calls.add(token := object())
        try:
            if _is_exiting:
                _end_daemon_thread()
            return function(*arguments, **keywords)
        except Error:
            if _is_exiting:
                _end_daemon_thread()
            raise
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            raise OutOfMemoryError(f"out of memory in {function.__name__}: {error}".removesuffix(": ")) from error
        finally:
            _calls.discard(token)
            if _is_exiting:
                _end_daemon_thread()

    return call


def _is_out_of_memory(error: Exception) -> bool:
    """PyTorch raises a plain RuntimeError for host memory."""
    signs = ("can't allocate memory", "bad_alloc", "out of memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def _end_daemon_thread() -> None:
    if threading.current_thread().daemon:
        raise SystemExit


def interruptibly(
    function: Callable[Arguments, Result], *arguments: Arguments.args, **keywords: Arguments.kwargs
) -> Result:
    """Makes a long call into the extension.

    Python runs signal handlers only on the main thread, and only between such calls. So that thread hands the call to
    another and waits, holding no lock of ours. If a handler raises, the call is told to give up.
    """
    interrupt = _native.Interrupt()
    results: list[Result] = []
    errors: list[BaseException] = []
    running = threading.Lock()

    def run() -> None:
        _calls.add(interrupt)
        try:
            results.append(interrupt.run(lambda: function(*arguments, **keywords)))
        except BaseException as error:
            errors.append(error)
        finally:
            _calls.discard(interrupt)
            running.release()

    running.acquire()
    if _is_exiting or threading.current_thread() is not threading.main_thread():
        run()
    else:
        _run_on_thread(run, running, interrupt)
    if errors:
        raise errors.pop()
    return results.pop()


def _run_on_thread(run: Callable[[], None], running: "threading.Lock", interrupt: _native.Interrupt) -> None:
    process = os.getpid()
    thread = threading.Thread(target=run, name="shardwright", daemon=True)
    try:
        try:
            thread.start()
        except RuntimeError:
            if thread in threading.enumerate():  # Then a signal's handler raised it.
                raise
            run()  # There is no room for a thread, or Python has begun to shut down.
        while not running.acquire(timeout=_POLL_SECONDS):
            if os.getpid() != process:
                raise UnavailableError("this process was forked during the call, which only its parent can finish")
    except BaseException:
        interrupt.request()
        running.acquire(timeout=_GRACE_SECONDS)
        raise


def warn(message: str) -> None:
    """Points at the line that called this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and str(frame.f_globals.get("__package__")).partition(".")[0] == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


@atexit.register
def _finish_calls() -> None:
    """A thread that is inside PyTorch or the extension when the interpreter ends would abort the process."""
    global _is_exiting
    _is_exiting = True
    deadline = time.monotonic() + 2 * _GRACE_SECONDS
    while _calls and time.monotonic() < deadline:
        for call in list(_calls):
            if isinstance(call, _native.Interrupt):
                call.request()
        time.sleep(_POLL_SECONDS)
    while not _native.close_calls():  # A message to another rank ends by the group's timeout.
        time.sleep(_POLL_SECONDS)


os.register_at_fork(after_in_child=_calls.clear)
