"""What the benchmark needs of anything that it times."""

from typing import Protocol

from bench.lookup.workload import Point
from tools.interop.torchrec_model import Outputs


class Contender(Protocol):
    """One way to look up the batches of one point, on one thread."""

    name: str
    point: Point

    def first_outputs(self) -> Outputs:
        """Its answer to the point's first batch."""

    def take_turn(self) -> float:
        """Calls it once on each batch, and returns the median microseconds of the calls after the warm-up."""
