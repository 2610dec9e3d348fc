"""Lookups on GPUs. Most need a wheel built with -C cuda=true, and a GPU, which may be an emulated one."""

import pytest
import torch
from torchrec import KeyedJaggedTensor

import shardwright
from shardwright import _native
from tests.python.models import ROWS, Ranker, assert_close, assert_equal, batch, dlrm, quantized

has_gpu = _native.gpu_count() > 0
has_cuda_tensors = has_gpu and torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not has_gpu, reason="there is no GPU")
needs_cuda_tensors = pytest.mark.skipif(not has_cuda_tensors, reason="PyTorch has no GPU")
GPU = torch.device("cuda:0")


def placements(plan):
    return {shard.placement for tables in plan.plan.values() for table in tables.values() for shard in table.shards}


def test_the_default_is_what_the_machine_has():
    assert placements(shardwright.shard_quant_model(dlrm())[1]) == {
        "rank:0/cuda:0" if has_cuda_tensors else "rank:0/cpu"
    }


@pytest.mark.skipif(has_gpu, reason="there is a GPU")
def test_cuda_is_refused_without_a_gpu_and_its_plans_run_on_the_cpu():
    model = Ranker()
    expected = quantized(model)(batch())
    with pytest.raises(shardwright.UnavailableError, match="cuda|CUDA"):
        shardwright.shard_quant_model(model, 2, "cuda")
    plan = shardwright.plan(model, world_size=2, compute_device="cuda")
    assert_close(shardwright.shard_quant_model(model, sharding_plan=plan)[0](batch()), expected)


@needs_gpu
def test_a_dlrm_gives_the_cpus_logits():
    on_cpu, _ = shardwright.shard_quant_model(dlrm(), compute_device="cpu")
    whole = {"*": {"sharding_types": ["table_wise", "column_wise"]}}
    on_gpu, plan = shardwright.shard_quant_model(dlrm(), 4, "cuda", gpus=[0], constraints=whole)
    assert all("cuda" in placement for placement in placements(plan))
    dense = torch.rand(6, 4)
    assert_equal(on_gpu(dense, batch()), on_cpu(dense, batch()))
    if has_cuda_tensors:  # The dense layers then add in another order.
        logits = on_gpu.to(GPU)(dense.to(GPU), batch().to(GPU))
        torch.testing.assert_close(logits.cpu(), on_cpu(dense, batch()))


@needs_gpu
@pytest.mark.parametrize("sharding_type", ["table_wise", "column_wise", "row_wise", "data_parallel"])
def test_on_a_gpu(sharding_type):
    expected = quantized(Ranker())(batch())
    constraints = {"*": {"sharding_types": [sharding_type], "min_partition": 8}}
    sharded, _ = shardwright.shard_quant_model(Ranker(), 3, "cuda", constraints=constraints, gpus=[0])
    assert_close(sharded(batch()), expected)
    if has_cuda_tensors:
        with torch.cuda.stream(torch.cuda.Stream()):
            outputs = sharded(batch().to(GPU))
            assert all(output.is_cuda for output in outputs.values())
            assert_close({name: output.cpu() for name, output in outputs.items()}, expected)


@needs_gpu
def test_deferred_errors_wait_to_be_asked_for():
    bad = KeyedJaggedTensor(["user", "movie", "history"], torch.tensor([1, ROWS, 2]), lengths=torch.tensor([1, 1, 1]))
    strict, _ = shardwright.shard_quant_model(Ranker(), compute_device="cuda", defer_errors=True)
    strict.ebc(bad)
    with pytest.raises(shardwright.InvalidInputError, match=f"in an earlier batch.*id {ROWS} is outside"):
        shardwright.check_deferred(strict)
    assert shardwright.check_deferred(strict) == 0

    lenient, _ = shardwright.shard_quant_model(Ranker(), compute_device="cuda", defer_errors=True, bad_ids="skip")
    lenient.ebc(bad)
    assert shardwright.check_deferred(lenient) == 1


@needs_gpu
def test_outputs_are_the_objects_that_the_allocator_made():
    """With an empty batch no kernel writes to them, so this needs no memory of a GPU."""
    sharded, _ = shardwright.shard_quant_model(Ranker(), compute_device="cuda")
    nothing = torch.utils.dlpack.to_dlpack
    ids, lengths = torch.empty(0, dtype=torch.int64), torch.empty(0, dtype=torch.int64)
    empty = _native.Batch(["clicks", "movie"], nothing(ids), nothing(lengths), None, None, (), None)
    made = []

    def allocate(dtype, rows, columns):
        made.append((dtype, torch.empty(rows, columns)))
        return made[-1][1]

    matrices, counts, _ = sharded.ec._engine.forward_on_gpu(empty, 0, allocate)
    assert [dtype for dtype, _ in made] == ["fp32", "int64"] * 2
    assert [id(each) for pair in zip(matrices, counts, strict=True) for each in pair] == [id(each) for _, each in made]

    def exhausted(dtype, rows, columns):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(shardwright.UnavailableError, match="CUDA out of memory"):
        sharded.ec._engine.forward_on_gpu(empty, 0, exhausted)


@needs_cuda_tensors
def test_outputs_belong_to_pytorchs_allocator():
    sharded, _ = shardwright.shard_quant_model(Ranker(), compute_device="cuda")
    features = batch().to(GPU)
    before = torch.cuda.memory_allocated()
    values = sharded.ebc(features).values()
    assert torch.cuda.memory_allocated() - before >= values.nbytes


@needs_cuda_tensors
def test_a_cuda_graph_replays_with_new_ids():
    oracle = quantized(Ranker())
    sharded, _ = shardwright.shard_quant_model(Ranker(), compute_device="cuda")
    features = batch().to(GPU)
    sharded.ebc(features)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = sharded.ebc(features).to_dict()
    features.values().fill_(7)
    graph.replay()
    assert_close({name: output.cpu() for name, output in outputs.items()}, oracle.ebc(features.to("cpu")).to_dict())
    assert shardwright.check_deferred(sharded) == 0
