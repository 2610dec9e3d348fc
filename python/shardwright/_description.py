"""What `describe` reads from a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shardwright._config import Config


@dataclass(frozen=True)
class Description:
    """A model, before the caller's options apply."""

    config: Config  # Completed.
    quantized: Mapping[tuple[str, str], str] = field(default_factory=dict)  # The types that cannot change.
    ties: list[list[str]] = field(default_factory=list)  # The full names of tables that share a weight.
