"""The options for rows that stay in a checkpoint."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, TypeAlias

from shardwright._errors import InvalidInputError

DiskReader: TypeAlias = Literal["io_uring", "pread"]


@dataclass(frozen=True)
class FileOptions:
    mmap: bool = False
    disk_reader: DiskReader | None = None
    read_timeout: timedelta | None = None

    def as_fields(self) -> dict[str, object]:
        """For the extension's options."""
        timeout = self.read_timeout
        if not isinstance(timeout, timedelta | None):
            raise InvalidInputError(f"read_timeout is {timeout!r}, but must be a datetime.timedelta")
        milliseconds = None if timeout is None else math.ceil(timeout.total_seconds() * 1000)
        return {"mmap": self.mmap, "disk_reader": self.disk_reader, "read_timeout_ms": milliseconds}
