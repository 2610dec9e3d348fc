"""TorchRec as a contender: sharded over CPU ranks, in the fastest of eager and TorchScript, int32 and int64 ids."""

import sys
import timeit
import warnings

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from safetensors.torch import load_file
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.planner import ParameterConstraints
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias_for_types

from bench.lookup.torch_contender import Model, TorchContender
from bench.lookup.workload import WORLD_SIZE, Workload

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


def torchrec(workload: Workload, sharding_type: str) -> TorchContender:
    set_propogate_device(True)  # Or sharding onto the CPU looks for a GPU driver.
    model = Model(workload)
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types(model, [EmbeddingBagCollection])
    keys = [table["name"] for table in workload.tables]
    eager, _ = shard_quant_model(
        quantize_inference_model(model),
        world_size=WORLD_SIZE,
        compute_device="cpu",
        sharding_device="cpu",
        constraints={key: ParameterConstraints(sharding_types=[sharding_type]) for key in keys},
    )
    eager.load_state_dict(load_file(workload.weights_file), strict=False)

    # The first call finishes setting the model up, so it comes before tracing.
    ids = torch.zeros(len(keys), dtype=torch.int32)
    eager(KeyedJaggedTensor(keys, ids, lengths=ids + 1))
    leaves = [IntNBitTableBatchedEmbeddingBagsCodegen.__name__]
    with warnings.catch_warnings(action="ignore"):  # About TorchRec's own type annotations.
        script = torch.jit.script(symbolic_trace(eager, leaf_modules=leaves))
    return TorchContender(eager, {"eager": eager, "TorchScript": script}, [torch.int32, torch.int64])
