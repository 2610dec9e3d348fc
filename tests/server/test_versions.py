"""Versions and updates in one process."""

import os
import shutil
import socket

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.server.tables import flip_a_bit, served_state, update_path, write_checkpoint, write_update, write_version
from tools.interop.server import wait_for


def reaches(server, *state, **options):
    wait_for(lambda: served_state(server, **options) == state, f"state {state}")


def logs(server, text):
    wait_for(lambda: text in server.log(), text)


def test_roll_out_updates_restart_and_roll_back(serve, command, folder):
    server = serve(folder)
    write_update(folder, 1, 1)
    reaches(server, 1, 1)
    write_version(command, folder, 10)
    write_version(command, folder, 9)
    write_update(folder, 10, 2)
    logs(server, "waits for update 1")
    assert served_state(server) == (10, 0)
    write_update(folder, 10, 1)
    reaches(server, 10, 2)
    server.kill()
    server.start()
    assert served_state(server) == (10, 2)
    update_path(folder, 10, 2).unlink()
    reaches(server, 10, 1)
    shutil.rmtree(folder / "10")
    shutil.rmtree(folder / "9")
    reaches(server, 1, 1)


def test_a_bad_version_is_reported_and_taken_once_it_is_mended(serve, command, folder, tmp_path):
    server = serve(folder)
    write_checkpoint(command, tmp_path / "whole", 2)
    content, path = (tmp_path / "whole").read_bytes(), folder / "2/model.safetensors"
    flip_a_bit(tmp_path / "whole", "seen")
    path.parent.mkdir()
    for damaged, words in ((content[:-9], "truncated"), ((tmp_path / "whole").read_bytes(), "checksum")):
        path.write_bytes(damaged)
        wait_for(lambda words=words: words in server.call("/v2/repository/index", b"")[1][-1]["reason"], words)
        assert served_state(server) == (1, 0) and server.metric("rejected_versions") == 1
    path.write_bytes(content)
    reaches(server, 2, 0)


def test_damage_to_what_is_serving_changes_nothing(serve, command, folder):
    write_version(command, folder, 2)
    for update in (1, 2):
        write_update(folder, 2, update)
    server = serve(folder)
    update_path(folder, 2, 1).write_bytes(b"junk")
    logs(server, "an update that was applied has been damaged")
    (folder / "2/model.safetensors").write_bytes(b"junk")
    wait_for(lambda: server.log().count("event=version_rejected") > 1)
    shutil.rmtree(folder.rename(folder.with_name("gone")))
    logs(server, "event=scan_failed")
    assert served_state(server) == (2, 2)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"item.ids": np.array([64]), "item.rows": np.ones((1, 4), np.float32)}, "id 64 cannot be updated"),
        ({"item.ids": np.array([1])}, "lacks 'item.rows'"),
        ({"item.weight": np.array([1])}, "has 'item.weight'"),
    ],
)
def test_a_bad_update_holds_later_ones_back(serve, folder, tensors, words):
    save_file(
        {"user.ids": np.array([1]), "user.rows": np.ones((1, 4), np.float32)} | tensors, update_path(folder, 1, 1)
    )
    write_update(folder, 1, 2)
    server = serve(folder)
    assert words in server.log() and served_state(server) == (1, 0)
    write_update(folder, 1, 1)
    reaches(server, 1, 2)


def test_a_checkpoint_may_be_replaced_by_a_larger_one(serve, command, tmp_path):
    write_checkpoint(command, tmp_path / "ranker.safetensors", 1)
    server = serve(tmp_path / "ranker.safetensors")
    before = server.metric("table_bytes")
    write_checkpoint(command, tmp_path / "next", 1, rows=100)
    os.replace(tmp_path / "next", tmp_path / "ranker.safetensors")
    wait_for(lambda: before < server.metric("table_bytes") < 2 * before)
    assert served_state(server, rows=100) == (1, 0)


def test_a_plan_leaves_room_for_a_roll_out_or_the_server_says_so(serve, command, folder):
    roomy, tight = (serve(folder, "--world-size", 4, "--memory", size) for size in ("3KiB", "1400B"))
    assert "needs a rolling restart" in tight.log() and "rolling restart" not in roomy.log()
    write_version(command, folder, 2)
    reaches(roomy, 2, 0)
    logs(tight, "this roll-out needs a rolling restart")
    assert served_state(tight) == (1, 0)


def test_a_start_that_cannot_work_names_its_cause(serve, run, command, folder, tmp_path):
    def refusal(*arguments, code=2):
        return run(command, "serve", "--http-port", 0, "--grpc-port", 0, *arguments, code=code, timeout=30)

    assert "No such file" in refusal(tmp_path / "missing")
    assert "no numbered folder" in refusal(tmp_path)
    assert "--insecure" in refusal(folder, "--host", "0.0.0.0")
    assert "need the same plan" in refusal(folder, "--rank", 0)
    assert "names rank 2, but the plan has 2 ranks" in refusal(folder, "--rank", 2, "--world-size", 2)
    assert "not HOST:PORT" in refusal(folder, "--shard", "0=localhost")
    assert "cannot listen for gRPC" in refusal(folder, "--grpc-port", serve(folder).grpc.rpartition(":")[2], code=1)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert "cannot listen for HTTP" in refusal(folder, "--http-port", taken.getsockname()[1], code=1)
    (folder / "1/model.safetensors").write_bytes(b"")
    assert "error: " in refusal(folder)
