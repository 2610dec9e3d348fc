"""Tables that stay on disk, alone and in a fleet."""

import json
import os
import shlex

import pytest

from tests.server.tables import (
    BAGS,
    PLAN,
    infer,
    request,
    served_state,
    write_update,
    write_version,
)
from tools.interop.server import wait_for

ROWS = 20_000
ON_DISK = ["--spill", "disk", "--memory", "100KiB"]
SAMPLE = json.dumps(BAGS)
COLD = BAGS | {"item": [[15_000], []]}


@pytest.fixture
def folder(command, tmp_path):
    write_version(command, tmp_path / "ranker", 1, ROWS)
    return tmp_path / "ranker"


@pytest.fixture
def plan(tmp_path):
    spill = {"spill": "disk", "cache_bytes": "8KiB"}
    tables = {path: {name: own | spill for name, own in module.items()} for path, module in PLAN["plan"].items()}
    (tmp_path / "plan.json").write_text(json.dumps({"plan": tables}))
    return tmp_path / "plan.json"


@pytest.fixture
def slow_disk(run, root, tmp_path):
    """The environment of a server whose disk is slow while the file exists, and that file."""
    flags = shlex.split(os.environ.get("SHARDWRIGHT_BAZEL_FLAGS", ""))
    run(root / "tools/bazel", "build", *flags, "//tests/server:slow_disk.so")
    own = {"LD_PRELOAD": str(root / "bazel-bin/tests/server/slow_disk.so"), "SLOW_DISK": str(tmp_path / "slow")}
    return os.environ | own, tmp_path / "slow"


@pytest.mark.parametrize("flags", [ON_DISK, ["--mmap"]], ids=["disk", "mmap"])
def test_updates_and_roll_outs(flags, serve, command, folder):
    server = serve(folder, *flags)
    write_update(folder, 1, 1)
    wait_for(lambda: served_state(server, ROWS) == (1, 1))
    assert server.metric("updated_bytes") > 0
    write_version(command, folder, 2, ROWS)
    wait_for(lambda: served_state(server, ROWS) == (2, 0))
    assert server.metric("disk_reader", version=2) == (flags == ON_DISK)

    os.truncate(folder / "2/model.safetensors", 5000)
    status, answer = infer(server, request(COLD))
    assert status == 503 and "table '" in answer["error"] and "truncated" in answer["error"]


def test_caches_are_warm_when_the_server_is_ready(serve, folder, tmp_path):
    (tmp_path / "sample.json").write_text(SAMPLE)
    (folder / "1/warmup").mkdir()
    (folder / "1/warmup/a.json").write_text(json.dumps(COLD))
    (folder / "1/warmup/b.json").write_text("{")
    server = serve(folder, *ON_DISK, "--warmup-input", tmp_path / "sample.json")
    misses = server.metric("cache_misses_total")
    assert served_state(server, ROWS) == (1, 0) and infer(server, request(COLD))[0] == 200
    assert server.metric("cache_misses_total") == misses > 0
    assert "event=warmup_failed" in server.log()


def test_a_fleet_warms_each_rank_and_follows_updates(fleet, folder):
    (folder / "1/warmup").mkdir()
    (folder / "1/warmup/sample.json").write_text(SAMPLE)
    front, ((zero,), (one,)) = fleet(replicas=1)
    assert zero.metric("cache_misses_total", table="ebc/user") >= 2
    assert one.metric("cache_misses_total", table="ec/seen") >= 3
    for update in (1, 2):
        write_update(folder, 1, update)
        wait_for(lambda update=update: served_state(front, ROWS) == (1, update))


def test_a_slow_disk_meets_the_deadline_with_an_error(serve, folder, slow_disk):
    environment, switch = slow_disk
    server = serve(folder, *ON_DISK, "--disk-reader", "pread", env=environment)
    assert served_state(server, ROWS) == (1, 0)
    switch.touch()
    status, answer = infer(server, request(COLD, timeout=100_000))
    assert status == 503 and "table 'item' in 'ebc'" in answer["error"] and "deadline" in answer["error"]
    assert server.metric("requests_total", code="late") == 1
    assert served_state(server, ROWS) == (1, 0)
    switch.unlink()
    assert infer(server, request(COLD))[0] == 200


def test_a_replica_with_a_slow_or_broken_disk_fails_no_request(serve, command, folder, plan, slow_disk, tmp_path):
    environment, switch = slow_disk
    write_version(command, tmp_path / "copy/ranker", 1, ROWS)
    flags = ["--plan", plan, "--disk-reader", "pread"]
    faulty = serve(tmp_path / "copy/ranker", *flags, "--rank", 0, env=environment)
    sound, one = (serve(folder, *flags, "--rank", rank) for rank in range(2))
    front = serve(folder, *flags, f"--shard=0={faulty.grpc},{sound.grpc}", f"--shard=1={one.grpc}")
    wait_for(lambda: front.is_ready() and front.metric("replica_up") == 3)

    cold_ids = iter(range(300, 10_000))

    def answers():
        status, answer = infer(front, request(BAGS | {"item": [[next(cold_ids)], []]}))
        assert status == 200, answer
        return True

    switch.touch()
    wait_for(lambda: answers() and front.metric("replica_calls_total", address=faulty.grpc, outcome="overtaken"))
    switch.unlink()
    os.truncate(tmp_path / "copy/ranker/1/model.safetensors", 1000)
    wait_for(lambda: answers() and faulty.metric("requests_total", code="unreadable"))
    sound.kill()
    wait_for(
        lambda: "table 'item'" in infer(front, request(BAGS | {"item": [[next(cold_ids)], []]}))[1].get("error", "")
    )
    assert front.is_ready()
