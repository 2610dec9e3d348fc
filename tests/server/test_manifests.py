"""The Kubernetes objects. tools/release-check gives them to a real API server."""

import json

import pytest
import yaml

from tests.server.tables import infer, state_of
from tools.interop.server import wait_for


@pytest.fixture
def manifests(run, command):
    def manifests(*arguments):
        objects = yaml.safe_load_all(run(command, "manifests", "--image", "ranker:1", *arguments))
        return {(each["kind"], each["metadata"]["name"]): each for each in objects}

    return manifests


def container_of(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]["containers"][0]


def test_the_pods_commands_make_a_fleet(manifests, serve, folder, plan, tmp_path):
    objects = manifests(folder, "--plan", plan, "--memory", "1GiB")
    (config_map,) = (each for (kind, _), each in objects.items() if kind == "ConfigMap")
    (tmp_path / "mounted.json").write_text(config_map["data"]["plan.json"])
    (tmp_path / "token").write_text("secret")
    places = {
        "/models/ranker": folder,
        "/plan/plan.json": tmp_path / "mounted.json",
        "/token/token": tmp_path / "token",
    }
    places["0.0.0.0"] = "127.0.0.1"

    def start(name):
        arguments = container_of(objects, name)["args"]
        for place, own in places.items():
            arguments = [argument.replace(place, str(own)) for argument in arguments]
        return serve(*arguments)

    for name in ("ranker-rank-0", "ranker-rank-1"):
        assert objects["Service", name]["spec"]["clusterIP"] == "None"
        places[f"{name}:8001"] = start(name).grpc
    front = start("ranker")
    wait_for(front.is_ready)
    for probe in ("livenessProbe", "readinessProbe"):
        assert front.call(container_of(objects, "ranker")[probe]["httpGet"]["path"])[0] == 200
    assert infer(front)[0] == 401
    assert state_of(infer(front, headers={"Authorization": "Bearer secret"})[1]) == (1, 0)


def test_memory_follows_the_plan_and_each_component_selects_its_own_pods(manifests, tmp_path):
    tables = [{"name": "t", "count": 2, "num_embeddings": 2**24, "embedding_dim": 64, "data_type": "FP32"}]
    (tmp_path / "ranker.json").write_text(json.dumps({"tables": tables}))
    objects = manifests(tmp_path / "ranker.json", "--world-size", 2, "--memory", "9GiB", "--replicas", 3)
    assert container_of(objects, "ranker-rank-1")["resources"]["requests"]["memory"] == f"{2 * 4096 + 1536}Mi"
    assert container_of(objects, "ranker")["resources"]["requests"]["memory"] == "1280Mi"
    assert objects["Deployment", "ranker-rank-0"]["spec"]["replicas"] == 3
    selectors = set()
    for name in ("ranker", "ranker-rank-0", "ranker-rank-1"):
        pod = objects["Deployment", name]["spec"]["template"]
        assert pod["metadata"]["labels"] == objects["Service", name]["spec"]["selector"]
        assert pod["metadata"]["labels"] == objects["PodDisruptionBudget", name]["spec"]["selector"]["matchLabels"]
        assert pod["metadata"]["labels"] == pod["spec"]["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"]
        selectors.add(str(pod["metadata"]["labels"]))
    assert len(selectors) == 3
    on_gpus = manifests(tmp_path / "ranker.json", "--world-size", 2, "--device", "cuda")
    assert container_of(on_gpus, "ranker-rank-0")["resources"]["limits"]["nvidia.com/gpu"] == "1"


@pytest.mark.parametrize(("gibibytes", "ranks"), [(64, 1), (16, 2)])
def test_the_result_of_capacity_fits_its_machines(manifests, run, command, tmp_path, gibibytes, ranks):
    tables = [{"name": "t", "count": 2, "num_embeddings": 2**24, "embedding_dim": 64, "data_type": "FP32"}]
    config, plan = tmp_path / "ranker.json", tmp_path / "plan.json"
    config.write_text(json.dumps({"tables": tables}))
    question = ["--qps", 9000, "--p99-ms", 30, "--dense-ms", 2, "--cores", 8, "--memory", f"{gibibytes}GiB"]
    report, _ = json.JSONDecoder().raw_decode(run(command, "capacity", config, *question, "-o", plan, "--json"))
    assert report["world_size"] == ranks
    objects = manifests(config, "--plan", plan)
    pods = {name: each["spec"]["replicas"] for (kind, name), each in objects.items() if kind == "Deployment"}
    shards = {f"ranker-rank-{rank}": report["replicas"] for rank in range(ranks) if ranks > 1}
    assert pods == {"ranker": report["machines"]} | shards
    on_a_machine = [container_of(objects, name)["resources"]["requests"] for name in ("ranker", *shards)[:2]]
    assert 7.9 < sum(float(each["cpu"]) for each in on_a_machine) <= 8
    assert 2 * 8192 / ranks < sum(int(each["memory"].removesuffix("Mi")) for each in on_a_machine) <= gibibytes * 1024


def test_text_stays_text_and_bad_names_are_refused(manifests, run, command, folder):
    text = 'a: "b"\n- $(HOME) {c} \x85\u2028\x7f'
    container = container_of(manifests(folder, "--volume-path", text, "--name", "no", "--insecure"), "no")
    assert container["args"][0] == "/models/" + text.replace("$", "$$") and "--insecure" in container["args"]
    assert "Kubernetes needs" in run(command, "manifests", folder, "--image", "x", "--name", "My_Model", code=2)
