"""Batching, overload, deadlines, slow clients and draining. A long batch delay holds requests in the queue."""

import contextlib
import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.server.tables import BAGS, KEYS, expected, infer, outputs_of, request, served_state
from tools.interop.server import call, wait_for

HOLD = ["--max-batch-delay-us", 10_000_000]


def connect(server, sent=b""):
    host, _, port = server.http.rpartition(":")
    connection = socket.create_connection((host, int(port)), timeout=30)
    connection.sendall(sent)
    return connection


def head(length, extra=""):
    return f"POST /v2/models/ranker/infer HTTP/1.1\r\nContent-Length: {length}\r\n{extra}\r\n".encode()


def test_a_batch_gives_each_request_what_it_would_get_alone(serve, folder):
    rng = random.Random(0)
    batches = [
        {key: [rng.choices(range(64), k=rng.randrange(4)) for _ in range(samples)] for key in rng.sample(KEYS, 3)}
        for samples in (1, 2, 3, 4)
    ]
    server = serve(folder, "--max-batch-size", 10, *HOLD)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda bags: infer(server, request(bags, keys=",".join(bags)))[1], batches))
        assert [outputs_of(answer) for answer in answers] == [expected(1, bags=bags) for bags in batches]
        assert (server.metric("batch_requests_count"), server.metric("batch_requests_sum")) == (1, 4)

        batches[1]["item"][1] = [64]
        statuses, answers = zip(
            *pool.map(lambda bags: infer(server, request(bags, keys=",".join(bags))), batches), strict=True
        )
    assert statuses == (200, 400, 200, 200) and "sample 1: id 64" in answers[1]["error"]
    assert outputs_of(answers[3]) == expected(1, bags=batches[3])


def test_a_request_does_not_wait_for_a_batch_beyond_its_deadline(serve, folder):
    server = serve(folder, "--max-batch-size", 10, "--max-batch-delay-us", 60_000_000)
    assert outputs_of(infer(server, request(timeout=2_000_000))[1]) == expected(1)


def test_a_full_queue_refuses_and_deadlines_pass_in_it(fleet):
    front, ranks = fleet("--workers", 1, "--max-queue-size", 2, replicas=1)
    ranks[0][0].process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(infer, front) for _ in range(2)]
        wait_for(lambda: front.metric("queue_depth") == 1)
        status, answer = infer(front, request(timeout=20_000))
        assert status == 503 and "deadline passed" in answer["error"]
        waiting.append(pool.submit(infer, front))
        wait_for(lambda: front.metric("queue_depth") == 2)
        status, answer = infer(front)
        assert status == 503 and "overloaded" in answer["error"]
        with grpc.insecure_channel(front.grpc) as channel, pytest.raises(grpc.RpcError) as caught:
            service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(service_pb2.ModelInferRequest())
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        ranks[0][0].process.send_signal(signal.SIGCONT)
        assert [each.result()[0] for each in waiting] == [200] * 3


def test_sizes_are_refused_before_the_body_comes(serve, folder):
    server = serve(folder, "--max-request-size", "1MiB")
    for sent, status in ((head(2**40), 413), (head(1, "X: " + "x" * 20_000 + "\r\n"), 413), (b"hello\r\n\r\n", 400)):
        with connect(server, sent) as connection:
            assert connection.recv(12) == b"HTTP/1.1 %d" % status
    assert infer(server, b" " * 3_000_000)[0] == 413
    with connect(server, b"GET /v2/health/live HTTP/1.1\r\nContent-Length: 5000\r\n\r\n") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    with (
        grpc.insecure_channel(server.grpc, compression=grpc.Compression.Gzip) as channel,
        pytest.raises(grpc.RpcError, match="gzip"),
    ):
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(service_pb2.ModelInferRequest(id="x" * 1000))
    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError, match="larger than max"):
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(service_pb2.ModelInferRequest(id="x" * 2**21))


def test_continue_chunks_and_pipelining(serve, folder):
    server, body = serve(folder), json.dumps(request()).encode()
    with connect(server, head(len(body), "Expect: 100-continue\r\n")) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body + head(len(body)) + body + head(len(body), "Connection: close\r\n") + body)
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200 OK") == 3
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/v2/models/ranker/infer", iter([body[:9], body[9:]]))
        assert outputs_of(json.load(connection.getresponse())) == expected(1)


def test_idle_connections_cannot_keep_a_request_out(serve, folder):
    server = serve(folder, "--max-connections", 50)
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(server, head(100) * (index % 2))) for index in range(200)]
        assert served_state(server) == (1, 0)
        assert idle[0].recv(1) == b""


def test_a_probe_gets_in_while_every_connection_waits_for_an_answer(serve, folder):
    server, body = serve(folder, "--max-connections", 8, "--max-batch-size", 100, *HOLD), json.dumps(request()).encode()
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(connect(server, head(len(body)) + body))
        wait_for(lambda: server.metric("queue_depth") == 20)
        assert server.is_ready()


def test_slow_senders_are_dropped_and_their_buffers_freed(serve, folder):
    server = serve(folder, "--buffer-memory", "1MiB", "--transfer-seconds", 2)
    large, sent = json.dumps(request()).encode().ljust(50_000), 600_000
    with connect(server, head(sent + 1) + b" " * sent) as slow, grpc.insecure_channel(server.grpc) as channel:
        wait_for(lambda: server.metric("buffer_bytes") == sent)
        status, answer = infer(server, large)
        assert status == 503 and "buffers of 1.00 MiB are full" in answer["error"]
        assert served_state(server) == (1, 0)

        def nothing():
            yield from slow.recv(1)  # It ends when the server drops that connection,
            wait_for(lambda: silent.done())  # and this when it drops the call.

        silent = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer").future(nothing())
        assert silent.code() in (grpc.StatusCode.CANCELLED, grpc.StatusCode.INVALID_ARGUMENT)
        assert slow.recv(1) == b""
    wait_for(lambda: server.metric("buffer_bytes") == 0)
    assert infer(server, large)[0] == 200
    assert "--buffer-memory is 1.00 MiB" in infer(server, large * 2)[1]["error"]


def test_sigterm_fails_readiness_and_answers_what_has_begun(serve, folder):
    server = serve(folder, "--max-batch-size", 4, *HOLD, "--drain-seconds", 2)
    with ThreadPoolExecutor(1) as pool, contextlib.closing(server.connect()) as idle:
        assert call(idle, "/v2/health/ready")[0] == 200
        queued = pool.submit(infer, server)
        wait_for(lambda: server.metric("queue_depth") == 1)
        body = json.dumps(request(BAGS)).encode()
        with connect(server, head(len(body)) + body[:-1]) as begun:
            server.process.terminate()
            wait_for(lambda: not server.is_ready())
            assert server.call("/v2/health/live")[0] == 200
            assert idle.sock.recv(1) == b""  # The ports are closed by now.
            begun.sendall(body[-1:])
            assert begun.recv(12) == b"HTTP/1.1 200"
        assert outputs_of(queued.result()[1]) == expected(1)
    assert server.process.wait(30) == 0
