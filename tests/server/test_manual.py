"""The examples of the server's pages and of the README, with free ports in the place of theirs."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.python.test_manual import blocks, commands
from tests.server.tables import infer, tensor
from tools.interop.server import wait_for

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="packages need PyTorch 2.13")


def test_examples(root, run, command, serve, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    addresses, servers, names = {}, [], {}

    def moved(text):
        for shown, actual in addresses.items():
            text = text.replace(shown, actual)
        return text

    def start(*arguments):
        flags = {"--http-port": 8000, "--grpc-port": 8001} | dict(zip(arguments[1::2], arguments[2::2], strict=True))
        servers.append(serve(*arguments))
        addresses[f"127.0.0.1:{flags['--http-port']}"] = servers[-1].http
        addresses[f"127.0.0.1:{flags['--grpc-port']}"] = servers[-1].grpc

    pages = [blocks(root / page) for page in ("docs/torchrec.md", "docs/server.md", "docs/fleet.md", "README.md")]
    for language, code in [pages[0][0], *pages[1], *pages[2], pages[3][1]]:
        if language == "python":
            Path("example.py").write_text(moved(code))
            names = runpy.run_path("example.py", names)
        for program, *arguments in commands(code) if language == "sh" else ():
            if program == "shardwright" and arguments[0] == "serve":
                start(*map(moved, arguments[1:-1]))
            elif program == "shardwright":
                run(command, *arguments)
    assert capsys.readouterr().out.endswith("1 (2, 1)\n") and "kind: Deployment" in Path("fleet.yaml").read_text()

    alone, replica, _, _, front, _ = servers
    wait_for(lambda: front.metric("replica_up") == 3)
    replica.kill()
    ((*_, url, _, body),) = commands(pages[3][2][1])
    path = url.removeprefix("http://127.0.0.1:8000")
    answers = [server.call(path, body.encode())[1] for server in (alone, front, servers[-1])]
    assert answers[0] == answers[1] == answers[2] and answers[0]["outputs"][0]["shape"] == [1, 1]

    # The DLRM can be batched. Two of these would add up, but each has a sample too many or too few.
    def with_rows(rows, samples):
        inputs = [tensor("values", [rows] * 2 * samples), tensor("lengths", [1] * 2 * samples)]
        return {"inputs": [*inputs, tensor("dense_features", [[rows] * 13] * rows, "FP32")]}

    batched = serve("ranker", "--max-batch-size", 6, "--max-batch-delay-us", 10_000_000)
    bodies = [with_rows(*sizes) for sizes in ((1, 1), (2, 2), (3, 3), (1, 2), (2, 1))]
    with ThreadPoolExecutor(3) as pool:
        for together, body in zip(pool.map(lambda body: infer(batched, body)[1], bodies[:3]), bodies, strict=False):
            assert together["outputs"][0]["data"] == pytest.approx(
                infer(front, body)[1]["outputs"][0]["data"], abs=1e-5
            )
        assert batched.metric("batch_requests_count") == 1
        assert [status for status, _ in pool.map(lambda body: infer(batched, body), bodies[3:])] == [400, 400]
