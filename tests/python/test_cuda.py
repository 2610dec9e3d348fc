"""compute_device. The tests that need a GPU also need a wheel built with -C cuda=true."""

import pytest
import torch

import shardwright
from shardwright import _native
from tests.python.models import Ranker, assert_close, batch, dlrm, quantized

has_gpu = _native.gpu_count() > 0 and torch.cuda.is_available()


def test_the_default_is_what_the_machine_has():
    _, plan = shardwright.shard_quant_model(dlrm())
    (shard,) = plan.plan["sparse_arch.embedding_bag_collection"]["user"].shards
    assert shard.placement == ("rank:0/cuda:0" if has_gpu else "rank:0/cpu")


@pytest.mark.skipif(has_gpu, reason="there is a GPU")
def test_cuda_is_refused_without_a_gpu_and_its_plans_run_on_the_cpu():
    model = Ranker()
    expected = quantized(model)(batch())
    with pytest.raises(shardwright.UnavailableError, match="cuda|CUDA"):
        shardwright.shard_quant_model(model, 2, "cuda")
    plan = shardwright.plan(model, world_size=2, compute_device="cuda")
    assert_close(shardwright.shard_quant_model(model, sharding_plan=plan)[0](batch()), expected)


@pytest.mark.skipif(not has_gpu, reason="needs a GPU")
@pytest.mark.parametrize("sharding_type", ["table_wise", "column_wise", "row_wise", "data_parallel"])
def test_on_a_gpu(sharding_type):
    expected = quantized(Ranker())(batch())
    constraints = {"*": {"sharding_types": [sharding_type], "min_partition": 8}}
    sharded, _ = shardwright.shard_quant_model(Ranker(), 3, "cuda", constraints=constraints, gpus=[0])
    assert_close(sharded(batch()), expected)
    with torch.cuda.stream(torch.cuda.Stream()):
        outputs = sharded(batch().to(torch.device("cuda:0")))
        assert all(output.is_cuda for output in outputs.values())
        assert_close({name: output.cpu() for name, output in outputs.items()}, expected)
