"""TorchRec as a contender: table-wise over CPU ranks, eager and as TorchScript, with int32 and int64 ids."""

import gc
import statistics
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from safetensors.torch import load, load_file
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias_for_types

from bench.lookup.workload import MODULE_PATH, WORLD_SIZE, Point, Workload
from tools.interop.torchrec_model import Outputs, build_collection

MAX_KERNEL_SLOWDOWN = 2.0


def require_fast_kernel() -> float:
    """Returns FBGEMM's time over that of PyTorch's own kernel on cached rows, and ends the script if it is far more.

    Some builds of FBGEMM fall back to a scalar kernel, and a win over that would mean nothing.
    """
    rows, dim, bags, length = 1000, 64, 512, 100
    ids = torch.randint(rows, (bags * length,), dtype=torch.int32)
    offsets = torch.arange(0, ids.numel() + 1, length, dtype=torch.int32)
    fbgemm = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("table", rows, dim, SparseType.INT8, EmbeddingLocation.HOST)],
        device="cpu",
        output_dtype=SparseType.FP32,
        bounds_check_mode=BoundsCheckMode.NONE,
    )
    fbgemm.initialize_weights()
    packed = torch.ops.quantized.embedding_bag_byte_prepack(torch.rand(rows, dim))
    kernels = [
        lambda: fbgemm(ids, offsets),
        lambda: torch.ops.quantized.embedding_bag_byte_rowwise_offsets(packed, ids, offsets, include_last_offset=True),
    ]
    fbgemm_seconds, pytorch_seconds = (min(timeit.repeat(kernel, number=1, repeat=50)) for kernel in kernels)
    slowdown = fbgemm_seconds / pytorch_seconds
    if slowdown > MAX_KERNEL_SLOWDOWN:
        sys.exit(
            f"error: FBGEMM takes {slowdown:.1f}x the time of PyTorch's own kernel, and at most {MAX_KERNEL_SLOWDOWN}x "
            "makes a fair rival. Run this with `tools/torchrec-python rival`."
        )
    return slowdown


class _Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, collection: torch.nn.Module) -> None:
        super().__init__()
        self.ebc = collection

    def forward(self, batch: KeyedJaggedTensor) -> torch.Tensor:
        return self.ebc(batch).values()


@dataclass
class TorchRecForm:
    name: str
    point: Point
    forward: Callable[[KeyedJaggedTensor], torch.Tensor]
    batches: list[KeyedJaggedTensor]
    widths: dict[str, int]  # Of the outputs, in the order of the sharded model's columns.

    def first_outputs(self) -> Outputs:
        with torch.inference_mode():
            columns = self.forward(self.batches[0]).split(list(self.widths.values()), dim=1)
        return {f"{MODULE_PATH}/{name}": values for name, values in zip(self.widths, columns, strict=True)}

    def take_turn(self) -> float:
        times_ns = []
        gc.disable()
        with torch.inference_mode():
            for batch in self.batches:
                start = time.perf_counter_ns()
                self.forward(batch)
                times_ns.append(time.perf_counter_ns() - start)
        gc.enable()
        return statistics.median(times_ns[self.point.warmup_calls :]) / 1000


class TorchRec:
    """A workload's sharded model, as `shard_quant_model` makes it by default."""

    name = "TorchRec"

    def __init__(self, workload: Workload) -> None:
        set_propogate_device(True)  # Or sharding onto the CPU looks for a GPU driver.
        model = _Model(build_collection(workload.config["modules"][0], device="meta"))
        quant_prep_enable_quant_state_dict_split_scale_bias_for_types(model, [EmbeddingBagCollection])
        self.eager, _ = shard_quant_model(
            quantize_inference_model(model), world_size=WORLD_SIZE, compute_device="cpu", sharding_device="cpu"
        )
        self.eager.load_state_dict(load_file(workload.weights_file), strict=False)

        # The first call finishes setting the model up, so it comes before tracing. It also shows the order of outputs.
        self.keys = [table["name"] for table in workload.tables]
        ids = torch.zeros(len(self.keys), dtype=torch.int32)
        result = self.eager.ebc(KeyedJaggedTensor(self.keys, ids, lengths=ids + 1))
        self.widths = dict(zip(result.keys(), result.length_per_key(), strict=True))

        leaves = [IntNBitTableBatchedEmbeddingBagsCodegen.__name__]
        with warnings.catch_warnings(action="ignore"):  # About TorchRec's own type annotations.
            self.script = torch.jit.script(symbolic_trace(self.eager, leaf_modules=leaves))

    def forms(self, point: Point) -> list[TorchRecForm]:
        """Batches are built beforehand, with the offsets that TorchRec would otherwise compute in the call."""
        stored = [load(file.read_bytes()) for file in point.batch_files]
        forms = []
        for id_name, dtype in (("int32", torch.int32), ("int64", torch.int64)):
            batches = [KeyedJaggedTensor(self.keys, s["values"].to(dtype), lengths=s["lengths"]).sync() for s in stored]
            for batch in batches:
                batch.offsets()
            for mode, forward in (("eager", self.eager), ("TorchScript", self.script)):
                forms.append(TorchRecForm(f"{mode}, {id_name}", point, forward, batches, self.widths))
        return forms
