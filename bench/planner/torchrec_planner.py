"""Drives real TorchRec, with no GPU: its planner for timing, and its estimators for scoring any plan."""

import logging
import signal
import time
from typing import Any

import torch
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.shard_estimators import EmbeddingPerfEstimator, EmbeddingStorageEstimator
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import Shard
from torchrec.inference.modules import DEFAULT_SHARDERS
from torchrec.modules.embedding_configs import DataType, EmbeddingBagConfig
from torchrec.quant.embedding_modules import EmbeddingBagCollection

from bench.planner.problems import BATCH_SIZE, Problem

logging.disable(logging.WARNING)


class _OutOfTime(BaseException):
    """Not an Exception, so that TorchRec cannot take it for a failed proposal."""


class TorchRecPlanner:
    def __init__(self, problem: Problem, data_type: str = "INT8") -> None:
        self._problem = problem
        tables = problem.tables()
        configs = [
            EmbeddingBagConfig(
                name=table.name,
                num_embeddings=table.num_embeddings,
                embedding_dim=table.embedding_dim,
                feature_names=[f"{table.name}_f{i}" for i in range(len(table.pooling_factors))],
                data_type=DataType[data_type],
            )
            for table in tables
        ]
        self._model = torch.nn.Module()
        self._model.ebc = EmbeddingBagCollection(
            configs, is_weighted=False, device=torch.device("meta"), quant_state_dict_split_scale_bias=True
        )
        self._topology = Topology(
            world_size=problem.world_size,
            local_world_size=problem.local_world_size,
            compute_device="cuda",
            hbm_cap=problem.memory_bytes,
        )
        self._constraints = {
            table.name: ParameterConstraints(
                sharding_types=["table_wise", "column_wise", "row_wise"],
                compute_kernels=["quant"],
                pooling_factors=table.pooling_factors,
            )
            for table in tables
        }

    def _enumerator(self) -> Any:
        shared = {"topology": self._topology, "constraints": self._constraints}
        estimators = [kind(**shared, is_inference=True) for kind in (EmbeddingPerfEstimator, EmbeddingStorageEstimator)]
        return EmbeddingEnumerator(**shared, batch_size=BATCH_SIZE, estimator=estimators)

    def time_planning(self, cap_s: float) -> float:
        """The seconds that `plan` alone takes with stock settings, or `cap_s` if it has not finished by then."""
        planner = EmbeddingShardingPlanner(
            topology=self._topology,
            batch_size=BATCH_SIZE,
            enumerator=self._enumerator(),
            storage_reservation=FixedPercentageStorageReservation(0.0),
            constraints=self._constraints,
        )

        def stop(*_: object) -> None:
            raise _OutOfTime

        signal.signal(signal.SIGALRM, stop)
        signal.setitimer(signal.ITIMER_REAL, cap_s)
        start = time.perf_counter()
        try:
            planner.plan(self._model, DEFAULT_SHARDERS)
            return time.perf_counter() - start
        except _OutOfTime:
            return cap_s
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def estimate(self, plan: dict[str, Any]) -> list[Any]:
        """A ShardingOption for each table of the plan, with TorchRec's time and bytes for its shards."""
        enumerator = self._enumerator()
        options = {option.name: option for option in enumerator.enumerate(self._model, DEFAULT_SHARDERS)}
        for name, option in options.items():
            entry = plan["plan"]["ebc"][name]
            option.sharding_type = entry["sharding_type"]
            option.shards = [
                Shard(size=shard["shard_sizes"], offset=shard["shard_offsets"], rank=rank)
                for shard, rank in zip(entry["shards"], entry["ranks"], strict=True)
            ]
        enumerator.populate_estimates(list(options.values()))
        return list(options.values())

    def score_ms(self, plan: dict[str, Any]) -> float:
        """Raises unless the plan is one that TorchRec could run: its estimators would take any."""
        options = self.estimate(plan)
        used_bytes = [0] * self._problem.world_size
        for option in options:
            self._check_shards(option)
            for shard in option.shards:
                used_bytes[shard.rank] += shard.storage.hbm
        if max(used_bytes) > self._problem.memory_bytes:
            raise ValueError(f"the plan needs {max(used_bytes)} bytes on one rank")
        return float(NoopPerfModel(self._topology).rate(options))

    def _check_shards(self, option: Any) -> None:
        rows, columns = option.tensor.shape
        world_size = self._problem.world_size
        found = [(shard.rank, *shard.offset, *shard.size) for shard in option.shards]
        if option.sharding_type == "row_wise":
            cuts = [min(i * -(-rows // world_size), rows) for i in range(world_size + 1)]
            sound = found == [(i, cuts[i], 0, cuts[i + 1] - cuts[i], columns) for i in range(world_size)]
        else:
            covered = 0
            sound = len(found) == 1 or option.sharding_type == "column_wise"
            for rank, row_offset, column_offset, height, width in found:
                sound &= 0 <= rank < world_size and (row_offset, column_offset, height) == (0, covered, rows)
                sound &= width == columns or (width >= 32 and width % 4 == 0)
                covered += width
            sound &= covered == columns
        if not sound:
            raise ValueError(f"table {option.name} is not soundly {option.sharding_type}: {found}")
