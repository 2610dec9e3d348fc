"""The Open Inference Protocol, as real clients speak it."""

import json
import re

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from tests.server.tables import BAGS, arrays, expected, infer, outputs_of, request, tensor, write_checkpoint
from tools.interop.server import Server


@pytest.fixture(scope="module")
def server(command, tmp_path_factory):
    path = tmp_path_factory.mktemp("protocol") / "ranker.safetensors"
    write_checkpoint(command, path, 1)
    with Server(command, path, "--world-size", 2, "--max-lookup-size", "1MiB") as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    module = getattr(tritonclient, request.param)
    with module.InferenceServerClient(getattr(server, request.param)) as client:
        client.module = module
        yield client


def inputs_for(client, named, **options):
    inputs = []
    for name, data in named.items():
        array = np.asarray(data)
        inputs.append(client.module.InferInput(name, array.shape, tritonclient.utils.np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, **options)
    return inputs


def as_json(client, call, *arguments):
    return call(*arguments, as_json=True) if client.module is tritonclient.grpc else call(*arguments)


def test_inference(client):
    result = client.infer("ranker", inputs_for(client, arrays()), request_id="é\n", timeout=10**7)
    assert {name: result.as_numpy(name).ravel().tolist() for name in expected(1)} == expected(1)
    assert result.as_numpy("ec/seen").shape == (3, 4)
    response = as_json(client, result.get_response)
    assert (response["id"], response["model_name"], response["model_version"]) == ("é\n", "ranker", "1")


def test_keys_in_another_order_and_one_output(client):
    bags = {"unused": [[5], []], "seen": BAGS["seen"], "user": BAGS["user"], "item": BAGS["item"]}
    named = arrays(bags) | {"lengths": np.int32(arrays(bags)["lengths"])}
    wanted = [client.module.InferRequestedOutput("ebc/item")]
    result = client.infer("ranker", inputs_for(client, named), "1", wanted, parameters={"keys": ",".join(bags)})
    assert result.as_numpy("ebc/item").ravel().tolist() == expected(1)["ebc/item"]
    assert result.as_numpy("ebc/user") is None


def test_inputs_by_feature_with_a_shared_bag(client):
    named = {f"{key}.{part}": data for key, own in BAGS.items() for part, data in arrays({key: own}).items()}
    result = client.infer("ranker", inputs_for(client, named))
    assert result.as_numpy("ebc/user").ravel().tolist() == expected(1)["ebc/user"]
    named |= {"user.values": [9], "user.lengths": [1], "inverse_indices": [[0, 0], [0, 1], [0, 1]]}
    result = client.infer("ranker", inputs_for(client, named))
    shared = expected(1, bags=BAGS | {"user": [[9], [9]]})
    assert {name: result.as_numpy(name).ravel().tolist() for name in shared} == shared


def test_health_metadata_config_statistics_and_index(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("ranker", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready("ranker", "2")
    assert "statistics" in as_json(client, client.get_server_metadata)["extensions"]
    metadata = as_json(client, client.get_model_metadata, "ranker")
    assert [(each["name"], list(map(int, each["shape"]))) for each in metadata["outputs"]] == [
        ("ebc/user", [-1, 4]),
        ("ebc/item", [-1, 4]),
        ("ec/seen", [-1, 4]),
        ("ec/seen.lengths", [-1]),
    ]
    config = as_json(client, client.get_model_config, "ranker")
    required = [
        (each["name"], each["data_type"]) for each in config.get("config", config)["input"] if not each.get("optional")
    ]
    assert required == [("values", "TYPE_INT64"), ("lengths", "TYPE_INT64")]
    index = as_json(client, client.get_model_repository_index)
    (entry,) = index if isinstance(index, list) else index["models"]
    assert (entry["name"], entry["version"], entry["state"]) == ("ranker", "1", "READY")

    def count():
        client.infer("ranker", inputs_for(client, arrays()))
        (stats,) = as_json(client, client.get_inference_statistics, "ranker")["model_stats"]
        return int(stats["inference_stats"]["queue"]["count"])

    assert count() + 1 == count()


@pytest.mark.parametrize(
    ("model", "named", "statuses", "words"),
    [
        ("other", arrays(), ("404", "StatusCode.NOT_FOUND"), "no model 'other'"),
        (
            "ranker",
            arrays(BAGS | {"item": [[64], []]}),
            ("400", "StatusCode.INVALID_ARGUMENT"),
            "'item', sample 0: id 64",
        ),
        (
            "ranker",
            arrays() | {"values": np.ones(8)},
            ("400", "StatusCode.INVALID_ARGUMENT"),
            r"'values' is FP64 \[8\]",
        ),
    ],
)
def test_errors(client, model, named, statuses, words):
    with pytest.raises(InferenceServerException, match=words) as caught:
        client.infer(model, inputs_for(client, named))
    assert caught.value.status() in statuses


def test_typed_contents_over_grpc(server):
    message = service_pb2.ModelInferRequest(model_name="ranker")
    for (name, data), datatype, field in zip(arrays().items(), ("INT64", "INT32"), ("int64", "int"), strict=True):
        message.inputs.add(name=name, datatype=datatype, shape=[len(data)], contents={f"{field}_contents": data})
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        response = client._client_stub.ModelInfer(message)
    assert np.frombuffer(response.raw_output_contents[0], np.float32).tolist() == expected(1)["ebc/user"]


def test_json_keeps_ids_above_2_to_the_53_as_numbers_or_text(server):
    body = request()
    assert outputs_of(infer(server, body)[1]) == expected(1)
    body["inputs"][0]["data"] = list(map(str, body["inputs"][0]["data"]))
    pretty = b"\xef\xbb\xbf" + json.dumps(body, indent=2, sort_keys=True).replace("\n", "\r\n").encode() + b"\r\n"
    assert outputs_of(infer(server, pretty, {"Content-Type": "application/x-www-form-urlencoded"})[1]) == expected(1)


def with_inputs(**changed):
    return {"inputs": [tensor(name, data) for name, data in (arrays() | changed).items() if data is not None]}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (with_inputs(lengths=None), 400, "input 'lengths' is missing"),
        (with_inputs(lengths=None, lenghts=[1]), 400, "'lengths' is missing; the request has 'lenghts'"),
        (with_inputs(weight=[1]), 400, "'weight' in this request (did you mean 'weights'?)"),
        (with_inputs(lengths=[1, 1, 3, 0, 1, 3]), 400, "key 'seen': its bags end at id 9"),
        (with_inputs(lengths=[1, 1, 4, -1, 1, 2]), 400, "-1"),
        (with_inputs(values=[1.5] * 8), 400, "input 'values': element 0 is '1.5'"),
        (with_inputs(values=[2**63] * 8), 400, "'9223372036854775808', which INT64 cannot hold"),
        (with_inputs() | {"outputs": [{"name": "ebc/usr"}]}, 400, "did you mean 'ebc/user'"),
        (request(keys="user,item"), 400, "no key 'seen'"),
        (with_inputs(values=[], lengths=[0] * 120_000), 413, "--max-lookup-size is 1.00 MiB"),
        (b"[" * 100_000, 400, "JSON object"),
        (b"", 400, "not valid JSON"),
        (b'{"id": "\xff"}', 400, "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(server, body, status, words):
    actual, answer = infer(server, body)
    assert actual == status and words in answer["error"], answer


def test_one_features_surplus_cannot_make_up_for_anothers_lack(server):
    named = {f"{key}.{part}": [1] for key in BAGS for part in ("values", "lengths")}
    named |= {"user.values": [1, 2], "item.lengths": [2]}
    status, answer = infer(server, {"inputs": [tensor(name, data) for name, data in named.items()]})
    assert status == 400 and "'user.values' and 'user.lengths'" in answer["error"]


def test_routes(server):
    assert server.call("/v2/models/ranker/versions/2/infer", request())[0] == 404
    assert server.call("/v2/models/r%61nker/versions/1/infer?x=1", request())[0] == 200
    assert server.call("/v2/models/%zz")[0] == 400
    assert server.call("/v2/models/ranker/infer")[0] == 404
    assert server.call("/v2/repository/models/ranker/load", {})[0] == 501
    assert server.call("/v2/models/ranker")[1]["properties"] == {"keys": "user,item,seen"}
    assert infer(server, request(), {"Content-Encoding": "gzip"})[0] == 400


def test_metrics_and_logs_keep_names_as_text(serve, run, command, tmp_path):
    name = 'a "b"\\\nc'
    config = {"tables": [{"name": "t", "num_embeddings": 4, "embedding_dim": 4, "id_map": {"kind": "keys"}}]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    stored = {"weight": np.ones((4, 4), np.float32), "weight_id": np.array([2**60 + 1])}
    save_file({f"ebc.embedding_bags.t.{part}": data for part, data in stored.items()}, tmp_path / "floats")
    (tmp_path / name / "1").mkdir(parents=True)
    (tmp_path / name / "2").mkdir()
    run(command, "quantize", "config.json", "--weights", "floats", "-o", f"{name}/1/model.safetensors", cwd=tmp_path)
    server = serve(tmp_path / name)

    before = server.metric("id_misses_total")
    _, answer = server.call("/v2/models/a%20%22b%22%5C%0Ac/infer", request({"t": [[2**60 + 1], [2**60]]}))
    assert answer["model_name"] == name and outputs_of(answer) == {"ebc/t": [1] * 4 + [0] * 4}
    families = {each.name: each.samples for each in text_string_to_metric_families(server.call("/metrics")[1])}
    assert [(each.labels, each.value) for each in families["shardwright_serving_version"]] == [({"model": name}, 1)]
    assert server.metric("id_misses_total", table="ebc/t") == before + 1
    assert server.metric("stage_duration_seconds_count") == 6
    assert "event=version_rejected" in server.log()
    for line in server.log().splitlines():
        assert re.fullmatch(r'time=\S+Z level=\w+ event=\w+( \w+=([^ "]+|"([^"\\]|\\.)*"))*', line)
