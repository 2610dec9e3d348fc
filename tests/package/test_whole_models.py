"""package and load, and packages under the command and the C++ library. Compiling is slow, so they share three."""

import copy
import json
import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import shardwright
from tests.python.managed_models import WIDE_IDS, hashed_map, managed, raw_batch, sorted_map
from tests.python.models import assert_close, seeded
from tools.interop.server import Server, json_request, wait_for

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="packages need PyTorch 2.13")


class RawRanker(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.pooled = managed(hashed_map(WIDE_IDS[::2]), seed=seed)
        self.sequence = managed(sorted_map(WIDE_IDS[::3]), "NONE", seed)
        self.head = seeded(nn.Sequential(nn.Linear(19, 8), nn.Dropout(), nn.Sigmoid(), nn.Linear(8, 1)), seed)
        self.register_buffer("levels", torch.tensor([0.25, 0.5]))
        self.pooled.register_forward_hook(lambda _, __, output: 2 * output[0].values())

    def forward(self, dense, features):
        seen = self.sequence(features)[0]["seen"]
        scores = self.head(torch.cat([dense.relu_(), self.pooled(features)], 1)).squeeze(1)
        return {"scores": scores + seen.values().sum() + self.levels[dense[:, 0].long()], "counts": seen.lengths()}


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = nn.EmbeddingBag(20, 4, mode="mean", padding_idx=0)
        self.tags = nn.EmbeddingBag(20, 4, mode="sum", include_last_offset=True)
        self.item = nn.Embedding(20, 4)
        self.all_items = nn.Linear(4, 20, bias=False)
        self.all_items.weight = self.item.weight
        seeded(self)

    def forward(self, history, starts, tags, ends, tag_weights, last, candidates, unused=None):
        user = self.history(history, starts) + self.tags(tags, ends, per_sample_weights=tag_weights) + self.item(last)
        scores = (self.item(candidates) @ user.unsqueeze(2)).squeeze(2)
        return scores, user + self.tags(candidates), (last > 3), self.all_items(user)


def sharded_towers(world_size):
    return shardwright.shard_quant_model(TwoTowers(), world_size, modules=["*"])[0]


def raw_inputs(samples):
    return torch.linspace(-1, 1, samples * 3).view(samples, 3), raw_batch(WIDE_IDS[: 2 * samples])


def tower_inputs(samples, each=2):
    ids, starts = torch.arange(samples * each) * 7 % 20, torch.arange(samples + 1) * each
    return (
        ids,
        starts[:-1],
        ids.flip(0),
        starts,
        ids / 9,
        starts[1:] % 20,
        (torch.arange(samples * (each + 1)) % 20).view(samples, -1),
    )


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages") / "ranker/1"
    model = RawRanker().train()
    shardwright.package(model, raw_inputs(4), folder, quantization_dtype="FP32")
    assert model.training and not any(isinstance(m, shardwright.ShardedEmbeddingCollection) for m in model.modules())
    return folder


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("towers")
    shardwright.package(sharded_towers(2), tower_inputs(3), folder, instruction_set="SSE2")
    return folder


@pytest.fixture(scope="module")
def built_command(run, root):
    """It has no Python in it."""
    run(
        root / "tools/bazel",
        "build",
        *shlex.split(os.environ.get("SHARDWRIGHT_BAZEL_FLAGS", "")),
        "//cli:shardwright",
        "//examples:run_package",
    )
    return root / "bazel-bin/cli/shardwright"


@torch.no_grad()
def test_a_loaded_package_is_called_like_the_model(ranker, towers):
    assert sorted(os.listdir(ranker)) == ["dense.pt2", "example.safetensors", "model.safetensors", "package.json"]
    assert os.listdir(ranker.parent) == ["1"]
    loaded, oracle = shardwright.load(ranker, world_size=3), RawRanker().eval()
    for samples in (1, 2, 25):
        dense, features = raw_inputs(samples)
        assert_close(loaded(dense, features=features), oracle(dense.clone(), features), 1e-5)
        assert dense.min() < 0  # The model writes to it, but not to the caller's.
    loaded, oracle = shardwright.load(towers), sharded_towers(1)
    for samples, each in ((1, 1), (9, 4), (2, 0)):
        assert_close(loaded(*tower_inputs(samples, each)), oracle(*tower_inputs(samples, each)), 1e-5)


def test_bad_inputs_are_named(ranker, towers):
    loaded, (dense, features) = shardwright.load(ranker), raw_inputs(3)
    for arguments, message in [
        ((dense[:2], features), r"'dense' is fp32 \[2, 3\] and 'pooled._embedding_module' is fp32 \[3, 16\]"),
        ((dense.T[:, :2], features), r"the model takes F32 \[s\d+, 3\]"),
        ((dense.double(), features), "'dense' is fp64"),
        ((dense + 99, features), "the dense layers failed on these inputs"),
        ((dense[:0], features), "must be at least 1"),
        ((None, features), "input 'dense' is missing"),
        ((dense, dense), "must be a KeyedJaggedTensor"),
        ((dense, features, 1), "too many positional arguments"),
    ]:
        with pytest.raises(shardwright.InvalidInputError, match=message):
            loaded(*arguments)
    history, starts, *others = tower_inputs(3)
    with pytest.raises(shardwright.InvalidInputError, match="'starts' must rise from 0 to the 6 ids of 'history'"):
        shardwright.load(towers)(history, starts * 9, *others)
    with pytest.raises(shardwright.InvalidInputError, match="no input 'unused'"):
        shardwright.load(towers)(*tower_inputs(3), history)


@torch.no_grad()
def test_a_package_takes_updates_and_is_replaced_whole(ranker, tmp_path):
    folder = shutil.copytree(ranker, tmp_path / "ranker")
    loaded = shardwright.load(folder)
    shardwright.package(RawRanker(1), raw_inputs(2), folder, quantization_dtype="FP32")
    answers = [shardwright.load(each)(*raw_inputs(5))["scores"] for each in (ranker, folder)]
    assert_close(answers[1], RawRanker(1).eval()(*raw_inputs(5))["scores"], 1e-5)
    with ThreadPoolExecutor(1) as pool:
        reloads = pool.submit(lambda: [shardwright.reload(loaded, (ranker, folder)[i % 2]) for i in range(10)])
        while not reloads.done():
            scores = loaded(*raw_inputs(5))["scores"]
            assert any(scores.equal(answer) for answer in answers)
    assert len(reloads.result()) == 10 and loaded(*raw_inputs(5))["scores"].equal(answers[1])
    assert shardwright.update_rows(loaded, "sequence._embedding_module/item", [-1], torch.ones(1, 8)).version == 1
    assert not loaded(*raw_inputs(5))["scores"].equal(answers[1])


def test_an_update_that_a_compiled_layer_would_miss_is_refused(towers):
    loaded = shardwright.load(towers)
    with pytest.raises(shardwright.InvalidInputError, match="shared its weight with 'all_items.weight'"):
        shardwright.update_rows(loaded, "item", [1], torch.ones(1, 4))
    assert shardwright.update_rows(loaded, "tags", [1], torch.ones(1, 4)).version == 1


@torch.no_grad()
def test_the_commands_and_the_library_run_it(
    ranker, towers, run, command, built_command, pytorch_folder, root, tmp_path
):
    dense, features = raw_inputs(7)
    shardwright.save_batch(features, tmp_path / "batch", {"dense": dense})
    expected = RawRanker().eval()(dense, features)
    with_libtorch = os.environ | {"SHARDWRIGHT_LIBTORCH": str(pytorch_folder)}
    for program, flags, env in [
        (built_command, [], with_libtorch),
        (command, [], None),
        (command, ["--processes"], None),
    ]:
        run(
            program, "run", ranker, "--world-size", 2, *flags, "--input", "batch", "-o", "output", cwd=tmp_path, env=env
        )
        assert_close(load_file(tmp_path / "output"), expected, 1e-5)
    assert "from PyTorch's" in run(built_command, "verify", towers, "--world-size", 4, env=with_libtorch)
    assert json.loads(run(built_command, "bench", ranker, "--iterations", 3, "--json", env=with_libtorch))["calls"] == 3
    assert "3 tables" in run(built_command, "plan", towers, "--world-size", 2, env={})
    assert "scores: fp32 [7]" in run(
        root / "bazel-bin/examples/run_package", ranker, tmp_path / "batch", env=with_libtorch
    )
    assert "libtorch" not in run("ldd", built_command)


def test_capacity_times_the_dense_layers(ranker, towers, run, command):
    for folder in (ranker, towers):
        question = ["--qps", 10, "--p99-ms", 1000, "--memory", "8GiB", "--batch-size", 64, "--json"]
        report, _ = json.JSONDecoder().raw_decode(run(command, "capacity", folder, *question))
        from_python = shardwright.capacity(folder, qps=10, p99_ms=1000, memory="8GiB", batch_size=64).to_dict()
        assert report["dense_ms"] > 0 and from_python["dense_ms"] > 0
        assert report["server_bytes"] == from_python["server_bytes"] > (1024 + 512) << 20


def test_a_missing_or_old_libtorch_is_explained(ranker, run, built_command, toolchain, tmp_path):
    for folder, cause in ((tmp_path, "none was found"), (toolchain, "is 2.10")):
        printed = run(built_command, "verify", ranker, code=1, env={"SHARDWRIGHT_LIBTORCH": str(folder)})
        assert f"needs LibTorch {torch.__version__}" in printed and cause in printed


def flip_a_late_bit(path):
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("spoil", [os.remove, lambda path: os.truncate(path, 300), flip_a_late_bit])
@pytest.mark.parametrize("part", ["dense.pt2", "example.safetensors", "model.safetensors", "package.json"])
def test_damage_is_reported_by_the_part(part, spoil, towers, run, command, tmp_path):
    folder = shutil.copytree(towers, tmp_path / "package")
    spoil(folder / part)
    with pytest.raises(shardwright.InvalidInputError, match=part):
        shardwright.load(folder)
    if spoil is os.remove:
        assert part in run(command, "verify", folder, code=2)


def test_parts_of_two_packages_and_other_hosts_are_refused(ranker, towers, tmp_path):
    folder = shutil.copytree(ranker, tmp_path / "package")
    shardwright.export(RawRanker(1).pooled, folder / "model.safetensors")
    with pytest.raises(
        shardwright.InvalidInputError, match="model.safetensors' is damaged, half written or from another"
    ):
        shardwright.load(folder)
    folder = shutil.copytree(towers, tmp_path / "other")
    (folder / "package.json").write_text((towers / "package.json").read_text().replace("SSE2", "NEON"))
    with pytest.raises(shardwright.UnavailableError, match="instruction_set 'NEON', which this host cannot run"):
        shardwright.load(folder)


class Branching(nn.Module):
    def forward(self, rows):
        return rows if rows.sum() > 0 else -rows


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.item, self.ebc, self.gate = nn.Embedding(20, 4), managed(sorted_map([1])), Branching()
        self.function = function

    def forward(self, ids, features):
        return self.function(self, ids, features)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, ids, _: m.item(ids % 5), "the input of 'item' is computed inside the model"),
        (lambda m, ids, _: m.item(ids.add_(1)), "the input of 'item' is computed inside the model"),
        (
            lambda m, _, kjt: m.ebc(kjt.permute([1, 0]))[0].values(),
            "the features of 'ebc._embedding_module' is computed",
        ),
        (lambda m, ids, kjt: m.item(ids) * kjt.lengths().sum(), "reads features.lengths"),
        (lambda m, ids, _: m.gate(m.item(ids)), r"module 'gate' \(a Branching\) cannot be exported"),
        (lambda m, _, kjt: m.ebc(kjt)[0], "'output' is a KeyedTensor"),
        (lambda m, ids, _: {"ids": m.item(ids)}, "output 'ids' has the name of an input"),
    ],
)
def test_what_cannot_be_packaged_is_named_and_leaves_nothing(function, message, tmp_path):
    with pytest.raises(shardwright.InvalidInputError, match=message):
        shardwright.package(
            Calls(function), (torch.tensor([1, 2]), raw_batch([1, 2, 3])), tmp_path / "package", modules=["item"]
        )
    assert not list(tmp_path.iterdir())


def test_a_folder_with_other_files_and_an_example_of_one_sample_are_refused(tmp_path):
    with pytest.raises(shardwright.InvalidInputError, match="at least 2 samples"):
        shardwright.package(copy.deepcopy(TwoTowers()), tower_inputs(1), tmp_path)
    (tmp_path / "notes").touch()
    with pytest.raises(shardwright.InvalidInputError, match="has 'notes' in it"):
        shardwright.package(TwoTowers(), tower_inputs(2), tmp_path)


def served(server, **inputs):
    """The status, and the outputs or the error."""
    body = json_request(inputs) | {"parameters": {"keys": "item,seen"}}
    status, answer = server.call(f"/v2/models/{server.name}/infer", body)
    if status != 200:
        return status, answer["error"]
    return status, {each["name"]: torch.tensor(each["data"]).view(each["shape"]) for each in answer["outputs"]}


@torch.no_grad()
def test_the_server_runs_a_package_alone_and_in_a_fleet(ranker, command):
    """PyTorch's protobuf and gRPC's are then in one process."""
    dense, features = raw_inputs(5)
    inputs = {"dense": dense, "values": features.values(), "lengths": features.lengths()}
    flags = [ranker.parent, "--world-size", 2, "--max-batch-size", 8]
    with (
        Server(command, *flags) as alone,
        Server(command, *flags, "--rank", 0) as zero,
        Server(command, *flags, "--rank", 1) as one,
        Server(command, *flags, f"--shard=0={zero.grpc}", f"--shard=1={one.grpc}") as front,
    ):
        wait_for(front.is_ready)
        for server in (alone, front):
            status, error = served(server, **inputs | {"dense": dense + 99})
            assert status == 400 and "the dense layers failed" in error
            assert_close(served(server, **inputs)[1], RawRanker().eval()(dense.clone(), features), 1e-5)
            assert "depend on the others in its batch" in server.log()


@torch.no_grad()
def test_the_server_takes_no_half_package_and_no_update_of_a_compiled_tie(towers, command, tmp_path):
    shutil.copytree(towers, tmp_path / "1")
    (tmp_path / "1/updates").mkdir()
    shardwright.save_update({"item/item": ([0], torch.ones(1, 4))}, tmp_path / "1/updates/1.safetensors")
    (tmp_path / "2").mkdir()
    shutil.copy(towers / "model.safetensors", tmp_path / "2")
    with Server(command, tmp_path, "--max-batch-size", 8) as server:
        names = ["history", "starts", "tags", "ends", "tag_weights", "last", "candidates"]
        _, outputs = served(server, **dict(zip(names, tower_inputs(4), strict=True)))
        assert_close(tuple(outputs.values()), sharded_towers(1)(*tower_inputs(4)), 1e-5)
        for words in ("an earlier version is a package", "which no update reaches", "takes offsets"):
            assert words in server.log()


def test_a_package_that_misses_its_example_is_never_served(ranker, command, tmp_path):
    shutil.copytree(ranker, tmp_path / "1")
    example = tmp_path / "1/example.safetensors"
    with safe_open(example, "pt") as file:
        tensors, metadata = load_file(example), {"keys": file.metadata()["keys"]}
    save_file(tensors | {"scores": tensors["scores"] + 1}, tmp_path / "changed", metadata)
    (tmp_path / "changed").replace(example)
    manifest = json.loads((tmp_path / "1/package.json").read_text())
    manifest["checksums"]["example.safetensors"] = shardwright._native.package_file_checksum(str(example))
    (tmp_path / "1/package.json").write_text(json.dumps(manifest))
    (tmp_path / "1/updates").mkdir()
    update = {"pooled._embedding_module/item": (WIDE_IDS[:1], torch.ones(1, 8))}
    shardwright.save_update(update, tmp_path / "1/updates/1.safetensors")

    with pytest.raises(RuntimeError, match="but PyTorch's was"):
        Server(command, tmp_path)
    flags = [tmp_path, "--world-size", 1]
    with Server(command, *flags, "--rank", 0) as shard, Server(command, *flags, f"--shard=0={shard.grpc}") as front:
        wait_for(lambda: "but PyTorch's was" in front.log())
        assert shard.metric("version_updates") == 1 and not front.is_ready()
