"""What the package asks of PyTorch's CUDA and NCCL, with stand-ins that record it. No GPU is needed."""

import contextlib
import gc
import os
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.dlpack import to_dlpack

import shardwright
from shardwright import _native, _planning
from shardwright._torch.joining import Join
from shardwright._torch.nccl import NcclTransport
from tests.python.models import dlrm

GIB = 1 << 30


@pytest.fixture
def gpus(monkeypatch):
    """Each one's memory. A test may change the list."""
    memory = [80 * GIB, 40 * GIB]
    monkeypatch.setattr(_native, "gpu_count", lambda: len(memory))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(memory))
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index, total_memory=memory[index])
    )
    return memory


@pytest.mark.parametrize(
    ("options", "device", "memory"),
    [
        ({}, "cuda", 80 * GIB),
        ({"world_size": 2}, "cuda", [80 * GIB, 40 * GIB]),
        ({"world_size": 4}, "cpu", None),
        ({"topology": {"world_size": 3}}, "cpu", None),
        ({"world_size": 4, "gpus": [0]}, "cuda", 20 * GIB),
        ({"world_size": 3, "gpus": [0, 0, 1]}, "cuda", 40 * GIB),
        ({"world_size": 2, "gpus": [1], "device_memory_size": GIB}, "cuda", [GIB]),
        ({"topology": {"compute_device": "cpu"}}, "cpu", None),
    ],
)
def test_ranks_get_gpus_only_if_there_are_enough_and_split_those_that_they_share(
    gpus, monkeypatch, options, device, memory
):
    def stop_at_planning(config):
        raise RuntimeError(config["topology"])

    model = dlrm()
    monkeypatch.setattr(_planning, "plan", stop_at_planning)
    with pytest.raises(RuntimeError) as stopped:
        shardwright.shard_quant_model(model, **options)
    topology = stopped.value.args[0]
    assert (topology["compute_device"], topology.get("memory")) == (device, memory)


class FakeNccl:
    made = []

    def __init__(self, store, rank, world_size, timeout):
        self.rank, self.size = lambda: rank, lambda: world_size
        self.calls = [f"blocking wait {os.environ.get('TORCH_NCCL_BLOCKING_WAIT')}"]
        self.may_close = threading.Event()
        self.may_close.set()
        self.looks = iter([False, False, True])
        FakeNccl.made.append(self)

    def __getattr__(self, name):
        return lambda *arguments: self.calls.append(name) or self

    def is_completed(self):
        self.calls.append("look")
        return next(self.looks)

    def shutdown(self):
        self.calls.append("shutdown")
        self.may_close.wait()


@pytest.fixture
def nccl(gpus, monkeypatch):
    monkeypatch.setattr(dist, "ProcessGroupNCCL", FakeNccl, raising=False)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr("shardwright._torch.nccl._POLL_SECONDS", 60)
    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
    return lambda seconds=60: (NcclTransport(dist.HashStore(), 0, 2, 1, timedelta(seconds=seconds)), FakeNccl.made[-1])


def test_the_models_nccl_group_has_no_watchdog_and_is_polled_before_it_is_waited_for(nccl):
    transport, group = nccl()
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ
    assert transport.exchange([None, to_dlpack(torch.zeros(3))], [None, to_dlpack(torch.zeros(2))], 60) is None
    del transport
    gc.collect()
    exchange = ["_start_coalescing", "recv", "send", "_end_coalescing", "look", "look", "look", "wait"]
    assert group.calls == ["blocking wait 1", *exchange, "shutdown"]


def test_a_broken_nccl_group_is_aborted_and_not_closed_in_good_order(nccl):
    transport, group = nccl()
    transport.give_up()
    del transport
    gc.collect()
    assert group.calls[1:] == ["abort"]


def test_closing_does_not_wait_for_ever_for_another_rank(nccl):
    transport, group = nccl(seconds=0.01)
    group.may_close.clear()
    del transport
    gc.collect()
    while "shutdown" not in group.calls:
        time.sleep(0.01)
    assert not group.may_close.is_set()
    group.may_close.set()


def test_the_command_binds_nccl_to_the_gpu_that_it_is_given(nccl):
    join = Join(0, 1, 60)
    join._store = dist.HashStore()
    join.connect("keys", "", "127.0.0.1")
    assert join.make_cuda(1).cuda_index == 1
    with pytest.raises(shardwright.UnavailableError, match="rank 0 is to use cuda:2, but PyTorch sees 2 GPUs"):
        join.make_cuda(2)
