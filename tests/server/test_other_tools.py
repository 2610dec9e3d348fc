"""Other projects' programs against the server and its manifests. tools/server-tool installs them."""

import contextlib
import json
import os
import socket
import subprocess

import pytest

from tests.server.tables import arrays, infer, request, state_of, write_version
from tools.interop.server import wait_for

pytestmark = pytest.mark.release


@pytest.fixture(scope="module")
def tool(root):
    return root / "tools/server-tool"


def test_curl(serve, run, folder):
    body = json.dumps(request()).ljust(20_000)
    answer = run("curl", "-sS", "--fail", "-d", body, f"http://{serve(folder).http}/v2/models/ranker/infer")
    assert state_of(json.loads(answer)) == (1, 0)


def test_grpcurl_needs_no_proto_file(serve, run, tool, folder):
    address = serve(folder).grpc
    assert "inference.GRPCInferenceService" in run(tool, "grpcurl", "-plaintext", address, "list")
    inputs = [
        {"name": name, "datatype": "INT64", "shape": [len(data)], "contents": {"int64_contents": list(map(str, data))}}
        for name, data in arrays().items()
    ]
    body = json.dumps({"model_name": "ranker", "inputs": inputs})
    answer = json.loads(
        run(tool, "grpcurl", "-plaintext", "-d", body, address, "inference.GRPCInferenceService/ModelInfer")
    )
    assert answer["modelVersion"] == "1" and len(answer["rawOutputContents"]) == 4


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_perf_analyzer(serve, run, tool, folder, tmp_path, protocol):
    server, data = serve(folder), {name: {"content": each, "shape": [len(each)]} for name, each in arrays().items()}
    (tmp_path / "data.json").write_text(json.dumps({"data": [data]}))
    flags = ["-i", protocol, "-u", getattr(server, protocol), "--input-data", tmp_path / "data.json"]
    assert "infer/sec" in run(tool, "perf_analyzer", "-m", "ranker", *flags, "--request-count", 200)
    assert server.metric("requests_total", protocol=protocol, code="ok") == server.metric("requests_total") >= 200


def test_promtool(fleet, serve, run, tool, command, folder):
    front, ranks = fleet()
    write_version(command, folder, 2)
    wait_for(lambda: infer(front)[1]["model_version"] == "2")
    for server in (front, ranks[0][0], serve(folder)):
        run(tool, "promtool", "check", "metrics", input=server.call("/metrics")[1])


@pytest.fixture(scope="module")
def kubectl(run, tool, toolchain, tmp_path_factory):
    """An API server and its etcd on loopback, without nodes."""
    folder = tmp_path_factory.mktemp("kubernetes")
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        etcd, peers, api = (probe.getsockname()[1] for probe in probes)
    run(toolchain / "bin/openssl", "genrsa", "-out", folder / "key")
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    store = f"http://127.0.0.1:{etcd}"
    programs = {
        "etcd": f"--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls=http://127.0.0.1:{peers}",
        "kube-apiserver": f"--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
        f"--secure-port={api} --endpoint-reconciler-type=none --cert-dir=certificates --token-auth-file=tokens "
        "--service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=test --service-account-key-file=key "
        "--service-account-signing-key-file=key",
    }
    client = [tool, "kubectl", f"--server=https://127.0.0.1:{api}", "--token=secret", f"--kubeconfig={os.devnull}"]
    client += [f"--certificate-authority={folder}/certificates/apiserver.crt", f"--cache-dir={folder}/cache"]
    run(tool, "kubectl", "version", "--client")  # It installs them.
    with contextlib.ExitStack() as stack:
        for program, flags in programs.items():
            process = stack.enter_context(
                subprocess.Popen([tool, program, *flags.split()], cwd=folder, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
        wait_for(
            lambda: subprocess.run([*client, "get", "namespace", "default"], capture_output=True).returncode == 0,
            seconds=120,
        )
        run(*client, "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
        yield lambda *arguments, **options: run(*client, "--warnings-as-errors", *arguments, **options)


@pytest.mark.parametrize("flags", [[], ["--tls-secret", "tls", "--device", "cuda"], ["--insecure", "--replicas", 1]])
def test_kubernetes_accepts_the_manifests(kubectl, run, command, folder, plan, flags):
    objects = run(command, "manifests", folder, "--plan", plan, "--image", "ranker:1", *flags)
    assert kubectl("apply", "--dry-run=server", "-f", "-", input=objects).count("created (server dry run)") == 10
    misspelt = objects.replace("readinessProbe", "readynessProbe")
    assert "unknown field" in kubectl("apply", "--dry-run=server", "-f", "-", input=misspelt, code=1)
