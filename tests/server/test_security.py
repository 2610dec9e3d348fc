"""Tokens and TLS, from clients and between servers. All of it is on loopback."""

import contextlib
import http.client
import ssl

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.server.tables import infer, request, state_of
from tools.interop.server import call, wait_for


@pytest.fixture(scope="module")
def keys(run, tmp_path_factory, toolchain):
    """Two authorities, "ca" and "other_ca", and a certificate for localhost from each: "ours" and "other"."""
    folder = tmp_path_factory.mktemp("keys")

    def make(name, *flags):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", f"{name}.key"]
        run(
            toolchain / "bin/openssl",
            "req",
            "-x509",
            *key,
            "-subj",
            f"/CN={name}",
            "-out",
            f"{name}.crt",
            *flags,
            cwd=folder,
        )

    for authority, name in (("ca", "ours"), ("other_ca", "other")):
        make(authority)
        extensions = ["-addext", "subjectAltName=DNS:localhost", "-addext", "basicConstraints=CA:FALSE"]
        make(name, "-CA", f"{authority}.crt", "-CAkey", f"{authority}.key", *extensions)
    return folder


def tls_flags(keys, name="ours"):
    return ["--tls-cert", keys / f"{name}.crt", "--tls-key", keys / f"{name}.key"]


def by_name(address):
    return address.replace("127.0.0.1", "localhost")


def https(server, keys, path, body=None, certificate=None, headers=None):
    context = ssl.create_default_context(cafile=keys / "ca.crt")
    if certificate:
        context.load_cert_chain(keys / f"{certificate}.crt", keys / f"{certificate}.key")
    with contextlib.closing(
        http.client.HTTPSConnection(by_name(server.http), context=context, timeout=30)
    ) as connection:
        return call(connection, path, body, headers)


def grpc_code(channel, token=None):
    with channel:
        metadata = [("authorization", f"Bearer {token}")] if token else []
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return stub.ModelMetadata.future(service_pb2.ModelMetadataRequest(name="ranker"), 30, metadata).code()


@pytest.mark.parametrize(
    "content", [b"s3cret#//", b"s3cret#//\r\n", "\ufeff s3cret#//\n".encode(), "s3cret#//\r\n".encode("utf-16")]
)
def test_a_token_however_its_file_was_saved(serve, folder, tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    server = serve(folder, "--token-file", tmp_path / "token")
    assert infer(server, headers={"Authorization": "bearer s3cret#//"})[0] == 200
    assert [infer(server, headers={"Authorization": f"Bearer {wrong}"})[0] for wrong in ("s3cret", "s3cret#/x")] == [
        401
    ] * 2
    assert [server.call(path)[0] for path in ("/v2/health/live", "/v2/health/ready", "/metrics", "/v2")] == [
        200,
        200,
        401,
        401,
    ]
    codes = [grpc_code(grpc.insecure_channel(server.grpc), token).name for token in ("s3cret#//", "wrong", None)]
    assert codes == ["OK", "UNAUTHENTICATED", "UNAUTHENTICATED"]
    assert "s3cret" not in server.log()


def test_client_certificates(serve, folder, keys):
    server = serve(folder, *tls_flags(keys), "--tls-client-ca", keys / "ca.crt")
    assert state_of(https(server, keys, "/v2/models/ranker/infer", request(), "ours")[1]) == (1, 0)
    assert https(server, keys, "/v2/models/ranker/infer", request())[0] == 401
    assert https(server, keys, "/v2/health/ready")[0] == 200
    with pytest.raises(OSError):
        https(server, keys, "/v2", certificate="other")
    with pytest.raises((OSError, http.client.HTTPException)):
        server.call("/v2")

    def channel(*files):
        return grpc.secure_channel(
            by_name(server.grpc), grpc.ssl_channel_credentials(*((keys / file).read_bytes() for file in files))
        )

    codes = [
        grpc_code(channel("ca.crt", *own)).name for own in (("ours.key", "ours.crt"), ("other.key", "other.crt"), ())
    ]
    assert codes == ["OK", "UNAVAILABLE", "UNAVAILABLE"]


def test_between_a_front_end_and_its_shards(serve, folder, plan, keys, tmp_path):
    for name in ("token", "wrong"):
        (tmp_path / name).write_text(name)
    guarded = [*tls_flags(keys), "--tls-client-ca", keys / "ca.crt", "--token-file", tmp_path / "token"]
    ranks = [serve(folder, "--plan", plan, "--rank", rank, *guarded) for rank in range(2)]

    def front_end(*flags, address=by_name):
        shards = [f"--shard={rank}={address(each.grpc)}" for rank, each in enumerate(ranks)]
        good = [*tls_flags(keys), "--shard-ca", keys / "ca.crt", "--shard-token-file", tmp_path / "token"]
        return serve(folder, "--plan", plan, *shards, *good, *flags)

    front = front_end()
    wait_for(lambda: https(front, keys, "/v2/health/ready")[0] == 200)
    assert state_of(https(front, keys, "/v2/models/ranker/infer", request())[1]) == (1, 0)
    refused = [
        (front_end("--shard-token-file", tmp_path / "wrong"), "the token is wrong"),
        (front_end("--shard-ca", keys / "other_ca.crt"), "handshake failed"),
        (front_end(address=str), "127.0.0.1 is not in peer certificate"),
        (front_end(*tls_flags(keys, "other")), f"address={ranks[0].grpc}"),
    ]
    for front, words in refused:
        wait_for(lambda front=front, words=words: words in front.log(), words)
        assert "event=replica_up" not in front.log()


def test_files_that_cannot_work_are_refused(run, command, folder, keys, tmp_path):
    (tmp_path / "empty").write_text("\n")
    for flags, words in (
        (["--token-file", tmp_path / "empty"], "must hold one token"),
        (["--tls-cert", keys / "ours.crt"], "go together"),
        (["--tls-cert", keys / "ours.key", "--tls-key", keys / "ours.crt"], "holds no CERTIFICATE"),
        (["--tls-cert", keys / "ours.crt", "--tls-key", keys / "other.key"], "--tls-key"),
        (["--host", "0.0.0.0", *tls_flags(keys)], "lets other machines in"),
    ):
        assert words in run(command, "serve", folder, "--http-port", 0, "--grpc-port", 0, *flags, code=2, timeout=30)
