"""Front ends and shard servers."""

import json
import shutil
import signal
import time

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from tests.server.tables import (
    PLAN,
    flip_a_bit,
    infer,
    served_state,
    update_path,
    write_checkpoint,
    write_update,
    write_version,
)
from tools.interop.server import wait_for


def test_each_process_holds_only_its_own_and_calls_are_spread(fleet):
    front, ranks = fleet()
    assert [served_state(front) for _ in range(200)] == [(1, 0)] * 200
    assert front.metric("table_bytes") == 0
    for replica in (*ranks[0], *ranks[1]):
        assert 1536 <= replica.metric("table_bytes") < 2048  # A table and a half.
        assert replica.metric("requests_total", protocol="shard", code="ok") > 5
    status, answer = infer(ranks[0][0])
    assert status == 400 and "shard server of rank 0" in answer["error"]


def test_a_stopped_replica_is_hedged_and_a_restarted_one_rejoins(fleet):
    front, ((first, second), _) = fleet()
    first.process.send_signal(signal.SIGSTOP)
    wait_for(
        lambda: (
            served_state(front) == (1, 0)
            and front.metric("replica_calls_total", address=first.grpc, outcome="overtaken")
        )
    )
    assert front.metric("hedged_calls_total", rank=0) > 0
    first.kill()
    second.kill()
    wait_for(lambda: not front.is_ready())
    status, answer = infer(front)
    assert status == 503 and "rank 0 has no live replica" in answer["error"]
    first.start()
    wait_for(front.is_ready)
    assert served_state(front) == (1, 0)


def test_a_roll_out_waits_for_every_rank_and_may_bring_another_plan(fleet, command, folder):
    front, ((replica,), _) = fleet(replicas=1)
    write_version_that_one_rank_rejects(command, folder, 2, "seen")
    wait_for(lambda: replica.metric("serving_version") == 2 and front.log().count("event=version_loaded") == 2)
    time.sleep(4)  # By now only the front end's lease keeps the first state.
    assert served_state(front) == (1, 0)
    for restarted in (replica, front):  # Each starts with version 2, and must find its way back.
        restarted.kill()
        restarted.start()
        wait_for(lambda: infer(front)[0] == 200)
        assert served_state(front) == (1, 0)

    moved = {"plan": PLAN["plan"] | {"ec": {"seen": {"sharding_type": "column_wise", "ranks": [1, 0]}}}}
    write_version(command, folder, 3, rows=100, plan=moved)
    wait_for(lambda: front.metric("serving_version") == 3)
    assert served_state(front, rows=100) == (3, 0)
    shutil.rmtree(folder / "3")
    wait_for(lambda: front.metric("serving_version") == 1)
    assert served_state(front) == (1, 0)


def test_an_update_is_served_only_once_every_rank_has_it(serve, folder, plan, tmp_path):
    behind = shutil.copytree(folder, tmp_path / "behind/ranker")
    ranks = [
        serve(own, "--plan", plan, "--rank", rank, "--keep-seconds", 0) for rank, own in enumerate((folder, behind))
    ]
    front = serve(folder, "--plan", plan, *(f"--shard={rank}={each.grpc}" for rank, each in enumerate(ranks)))
    wait_for(front.is_ready)
    for update in (1, 2):
        write_update(folder, 1, update)
    wait_for(lambda: ranks[0].metric("version_updates") == 2)
    assert served_state(front) == (1, 0)
    for update in (1, 2):
        write_update(behind, 1, update)
        wait_for(lambda update=update: served_state(front) == (1, update))
        assert front.metric("serving_updates") == update


def test_a_front_end_holds_rank_0_only_if_told_to(serve, folder, plan):
    shard = serve(folder, "--plan", plan, "--rank", 1)
    flags = [folder, "--plan", plan, "--shard", "1=" + shard.grpc.replace("127.0.0.1", "localhost")]
    with pytest.raises(RuntimeError, match="no --shard 0=HOST:PORT; to hold them in the front end"):
        serve(*flags)
    front = serve(*flags, "--serving", "front_end")
    wait_for(front.is_ready)
    write_update(folder, 1, 1)
    wait_for(lambda: served_state(front) == (1, 1))


def test_a_front_end_says_what_is_wrong_with_a_replica(serve, folder, plan, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(PLAN).replace("[0, 1]", "[1, 0]"))
    zero, other = (
        serve(folder, "--plan", plan, "--rank", 0),
        serve(folder, "--plan", tmp_path / "other.json", "--rank", 1),
    )
    for wrong, words in ((zero, "it serves rank 0"), (other, "another plan"), (serve(folder), "no shard server")):
        front = serve(folder, "--plan", plan, f"--shard=0={zero.grpc}", f"--shard=1={wrong.grpc}")
        wait_for(lambda front=front, words=words: words in infer(front)[1]["error"], words)


def write_version_that_one_rank_rejects(command, folder, number, key):
    write_checkpoint(command, folder / ".draft/model.safetensors", number)
    flip_a_bit(folder / ".draft/model.safetensors", key)
    (folder / ".draft").rename(folder / str(number))


def test_a_fleet_finds_the_highest_version_that_no_rank_rejects_and_follows_its_updates(fleet, command, folder):
    write_version_that_one_rank_rejects(command, folder, 2, "user")
    write_version_that_one_rank_rejects(command, folder, 3, "seen")
    for update in (1, 2):
        write_update(folder, 1, update)
    front, _ = fleet(replicas=1)
    assert served_state(front) == (1, 2)
    update_path(folder, 1, 2).rename(update_path(folder, 1, "2.bad"))
    wait_for(lambda: served_state(front) == (1, 1))


def test_a_version_that_one_rank_rejects_does_not_hide_the_one_below(fleet, command, folder):
    front, ranks = fleet(replicas=1)
    write_version_that_one_rank_rejects(command, folder, 3, "seen")
    wait_for(lambda: "event=version_rejected" in ranks[1][0].log())
    wait_for(lambda: "event=version_loaded version=3" in front.log())
    write_version(command, folder, 2)
    wait_for(lambda: served_state(front) == (2, 0))
    wait_for(lambda: front.log().count("event=version_loaded version=3") == 2)
    shutil.rmtree(folder / "2")
    wait_for(lambda: served_state(front) == (1, 0))
    write_checkpoint(command, folder / "3/model.safetensors", 3)
    wait_for(lambda: served_state(front) == (3, 0))


def test_a_rank_goes_back_to_an_update_that_it_has_forgotten(serve, folder, plan, tmp_path):
    write_update(folder, 1, 1)
    behind = shutil.copytree(folder, tmp_path / "behind/ranker")
    write_update(folder, 1, 2)
    ranks = [
        serve(own, "--plan", plan, "--rank", rank, "--keep-seconds", 0) for rank, own in enumerate((folder, behind))
    ]
    time.sleep(4)
    front = serve(folder, "--plan", plan, *(f"--shard={rank}={each.grpc}" for rank, each in enumerate(ranks)))
    wait_for(front.is_ready)
    assert served_state(front) == (1, 1) and ranks[0].log().count("event=version_loaded") == 2
    write_update(behind, 1, 2)
    wait_for(lambda: served_state(front) == (1, 2))


def test_a_plan_may_shrink_but_a_checkpoint_needs_checksums(fleet, command, folder):
    front, _ = fleet(replicas=1)
    whole = {"sharding_type": "table_wise", "ranks": [0]}
    write_version(command, folder, 2, plan={"plan": {"ebc": {"user": whole, "item": whole}, "ec": {"seen": whole}}})
    wait_for(lambda: served_state(front) == (2, 0))
    with safe_open(folder / "2/model.safetensors", "np") as file:
        config = {"shardwright.config": file.metadata()["shardwright.config"]}
    (folder / "3").mkdir()
    save_file(load_file(folder / "2/model.safetensors"), folder / "3/model.safetensors", config)
    wait_for(lambda: "has no checksums" in front.log())
