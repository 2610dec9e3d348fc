"""The `shardwright` command."""

import importlib.util
import os
import signal
import sys
import warnings
from typing import TYPE_CHECKING

from shardwright import _native
from shardwright._errors import UnavailableError

if TYPE_CHECKING:
    from shardwright._torch.joining import Join


def _make_join(rank: int, world_size: int, timeout_seconds: float) -> "Join":
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns if NumPy is missing.
            from shardwright._torch.joining import Join
    except ModuleNotFoundError as error:
        raise UnavailableError(f"running a process per rank needs {error.name}, which is not installed") from error
    return Join(rank, world_size, timeout_seconds)


def main() -> int:
    # Python's own handlers would not run until the command was over.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A background job goes on ignoring it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # For packages. Finding PyTorch does not import it.
    if (torch := importlib.util.find_spec("torch")) is not None and torch.origin is not None:
        os.environ.setdefault("SHARDWRIGHT_LIBTORCH", os.path.dirname(torch.origin))
    arguments = [b"shardwright", *map(os.fsencode, sys.argv[1:])]
    rank_program = [os.fsencode(sys.executable), b"-P", b"-m", b"shardwright"]
    serve_program = os.path.join(os.path.dirname(__file__), "_server", "shardwright-serve")
    code = _native.run_command(arguments, rank_program, os.fsencode(serve_program), _make_join)
    if code != 0:
        os._exit(code)  # A join that stalled has left a thread in PyTorch, for which Python's own exit could wait.
    return code


if __name__ == "__main__":
    sys.exit(main())
