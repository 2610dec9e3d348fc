"""Runs `shardwright serve` on loopback, for tests and benchmarks."""

import http.client
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

T = TypeVar("T")


def wait_for(condition: Callable[[], T], what: str = "a condition", seconds: float = 30) -> T:
    """Returns the first result that is true."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.02)
    return result


def memory_of(process: int, field: str) -> int:
    """The bytes of a field of its status, such as VmRSS or VmHWM."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{process}/status").read_text())
    assert found
    return int(found[1]) * 1024


def json_request(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """For PyTorch's fp32 and int64 tensors, by name."""
    inputs = [
        {"name": name, "datatype": "FP32" if t.is_floating_point() else "INT64", "shape": t.shape, "data": t.tolist()}
        for name, t in tensors.items()
    ]
    return {"inputs": inputs}


class Server:
    """It has loaded its model when the constructor returns. A restart keeps its ports."""

    def __init__(self, command: Path, *arguments: object, env: Mapping[str, str] | None = None) -> None:
        self._command, self._env = [str(command), "serve", "--json", *map(str, arguments)], env
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115 - close() closes it.
        self.http = self.grpc = "127.0.0.1:0"
        self.start()

    def start(self) -> None:
        ports = ["--http-port", self.http.rpartition(":")[2], "--grpc-port", self.grpc.rpartition(":")[2]]
        self.process = subprocess.Popen(self._command + ports, stdout=subprocess.PIPE, stderr=self._log, env=self._env)
        assert self.process.stdout
        with self.process.stdout as output:
            line = output.readline()
        if not line:
            raise RuntimeError(f"the server exited with {self.process.wait()}:\n{self.log()}")
        announced = json.loads(line)
        self.name, self.http, self.grpc = announced["name"], announced["http"], announced["grpc"]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._log.close()

    def log(self) -> str:
        return Path(self._log.name).read_text()

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self.http, timeout=60)

    def call(self, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> tuple[int, Any]:
        """GETs, or POSTs a body of bytes or JSON. Returns the status and the answer, parsed if it is JSON."""
        connection = self.connect()
        try:
            return call(connection, path, body, headers)
        finally:
            connection.close()

    def is_ready(self) -> bool:
        return self.call("/v2/health/ready")[0] == 200

    def metric(self, name: str, **labels: object) -> float:
        """The sum over the series that have those labels."""
        series = re.findall(rf"^shardwright_{name}(\{{.*\}})? (\S+)$", self.call("/metrics")[1], re.MULTILINE)
        return sum(float(value) for own, value in series if all(f'{k}="{v}"' in own for k, v in labels.items()))


def call(
    connection: http.client.HTTPConnection, path: str, body: Any = None, headers: Mapping[str, str] | None = None
) -> tuple[int, Any]:
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("GET" if body is None else "POST", path, data, dict(headers or {}))
    response = connection.getresponse()
    text = response.read().decode()
    return response.status, json.loads(text) if response.headers["Content-Type"] == "application/json" else text
