"""The `shardwright` command."""

import os
import signal
import sys
import warnings
from datetime import timedelta
from typing import Any

from shardwright import _native


def _join(rendezvous: dict[str, Any], timeout_seconds: float) -> _native.ProcessGroup | str:
    """The group, or why it could not be joined."""
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns if NumPy is missing.
            from shardwright._torch.joining import join
    except ModuleNotFoundError as error:
        return f"running a process per rank needs {error.name}, which is not installed"
    try:
        return join(rendezvous, timedelta(seconds=timeout_seconds))
    except (OSError, RuntimeError) as error:
        return f"join failed on rank {rendezvous['rank']}: " + str(error).partition("\n")[0]


def main() -> int:
    # Python's own handlers would not run until the command was over.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    arguments = [b"shardwright", *map(os.fsencode, sys.argv[1:])]
    return _native.run_command(arguments, [os.fsencode(sys.executable), b"-P", b"-m", b"shardwright"], _join)


if __name__ == "__main__":
    sys.exit(main())
