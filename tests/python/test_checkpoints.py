"""export and convert."""

import collections
import json
import os
import pickle
import re
import shutil
import sys
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchrec import EmbeddingBagCollection

import shardwright
from shardwright._torch import conversion
from tests.python.models import (
    Holder,
    Ranker,
    assert_close,
    assert_equal,
    bags,
    batch,
    dlrm,
    plain_state,
    quantized,
    seeded,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TYPES = {"per_table_weight_dtype": {"user": torch.quint4x2, "movie": torch.half}}


@pytest.fixture
def exported(tmp_path):
    shardwright.export(Ranker(), tmp_path / "exported", **TYPES)
    return (tmp_path / "exported").read_bytes()


def converted(source, **options):
    shardwright.convert(source, Ranker("meta"), source.parent / "converted", **TYPES, **options)
    return (source.parent / "converted").read_bytes()


def test_export_writes_torchrecs_quantized_state_dict(tmp_path):
    model = Ranker()
    report = shardwright.export(model, tmp_path / "model", **TYPES)
    assert_equal(load_file(tmp_path / "model"), plain_state(quantized(model, **TYPES)))
    assert_equal(dict(model.state_dict()), dict(Ranker().state_dict()))
    assert [(table.name, table.data_type) for table in report[:3]] == [
        ("user", "INT4"),
        ("movie", "FP16"),
        ("watched", "INT8"),
    ]
    assert report[0].relative_rms_error > report[2].relative_rms_error > report[1].relative_rms_error > 0


def test_float_quantized_and_sharded_models_export_alike(tmp_path, exported):
    rows = {"*": {"sharding_types": ["row_wise"]}}
    sharded, _ = shardwright.shard_quant_model(Ranker(), 3, constraints=rows, **TYPES)
    for model in (quantized(Ranker(), **TYPES), quantized(Ranker(), split=True, **TYPES), sharded):
        shardwright.export(model, tmp_path / "model")
        assert (tmp_path / "model").read_bytes() == exported


def test_the_command_serves_an_export_with_nothing_else(tmp_path, run, command):
    shardwright.export(Ranker(), tmp_path / "model", world_size=3, profile=shardwright.profile(batch()))
    shardwright.save_batch(batch(), tmp_path / "batch")
    run(command, "run", "model", "--input", "batch", "-o", "output", cwd=tmp_path)
    expected = {name: value for name, value in quantized(Ranker())(batch()).items() if not name.endswith(".ids")}
    assert_close(load_file(tmp_path / "output"), expected)
    assert shardwright.plan(tmp_path / "model").world_size == 3


def test_an_export_that_safetensors_split_is_served_and_its_checksums_hold(tmp_path, exported):
    tensors = load_file(tmp_path / "exported")
    files = {name: f"part {i % 3}" for i, name in enumerate(tensors)}
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))

    def served():
        with safe_open(tmp_path / "exported", "pt") as whole:
            for file in set(files.values()):
                save_file({n: t for n, t in tensors.items() if files[n] == file}, tmp_path / file, whole.metadata())
        return shardwright.shard_quant_model(Ranker(), 2, checkpoint=index)[0](batch())

    assert_close(served(), quantized(Ranker(), **TYPES)(batch()))
    assert shardwright.describe(index) == shardwright.describe(tmp_path / "exported")
    tensors["ebc.embedding_bags.watched.weight"][7, 9] ^= 1
    with pytest.raises(shardwright.InvalidInputError, match="table 'watched' in 'ebc': .* is damaged"):
        served()


def test_names_of_any_kind(tmp_path):
    names = ["with space", "a/b", "ユーザー", "😀", "<b>"]  # PyTorch allows no dot in a module's name.
    model = seeded(Holder(**{"модель 1": EmbeddingBagCollection([bags(name) for name in names])}))
    constraints = {name: {"sharding_types": ["row_wise"]} for name in names}
    assert [table.name for table in shardwright.export(model, tmp_path / "名 前")] == names
    shardwright.plan(tmp_path / "名 前", world_size=2, constraints=constraints).save(tmp_path / "plan")
    plan = shardwright.Plan.load(tmp_path / "plan")
    expected = quantized(model).get_submodule("модель 1")(batch(keys=names)).to_dict()
    sharded, _ = shardwright.shard_quant_model(model, 2, sharding_plan=plan, checkpoint=tmp_path / "名 前")
    assert_close(sharded.get_submodule("модель 1")(batch(keys=names)).to_dict(), expected)

    torch.save({"model": {"ebc.embedding_bags.a.b.weight": torch.ones(2, 4)}}, tmp_path / "saved")
    config = {"tables": [{"name": "a.b", "num_embeddings": 2, "embedding_dim": 4}]}
    assert shardwright.convert(tmp_path / "saved", config, tmp_path / "dots")[0].name == "a.b"


def test_max_error_chooses_types(tmp_path):
    # Uniform values have a relative RMS error of about 1 / (2^bits - 1).
    assert {table.data_type for table in shardwright.export(Ranker(), tmp_path / "model", max_error=0.1)} == {"INT4"}


def test_other_tensors_of_any_shape_and_type_and_a_shared_collection(tmp_path):
    ebc = Ranker().ebc
    model = Holder(a=ebc, b=ebc)
    others = {
        "flag": torch.tensor(True),
        "none": torch.zeros(0, 3),
        "column": torch.arange(6).view(2, 3)[:1, 1],
        "large": torch.rand(700, 2, 1000).bfloat16().transpose(1, 2),
    }
    for name, tensor in others.items():
        model.register_buffer(name, tensor)
    shardwright.export(model, tmp_path / "model")
    assert_equal({name: t for name, t in load_file(tmp_path / "model").items() if not name.startswith("a.")}, others)


def test_a_failed_export_leaves_the_earlier_file(tmp_path, exported):
    model = Ranker()
    model.ec.embeddings["viewed"].weight[0, 0] = float("inf")
    with pytest.raises(shardwright.InvalidInputError, match="'viewed'"):
        shardwright.export(model, tmp_path / "exported")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [exported]


@pytest.mark.parametrize("form", ["float", "quantized", "training", "views"])
def test_convert_from_torch_save(tmp_path, exported, form):
    state = (quantized(Ranker(), **TYPES) if form == "quantized" else Ranker()).state_dict()
    if form == "training":
        moments = {name: {"momentum": torch.ones(3)} for name in state}
        plain = [{1}, b"bytes", torch.device("cpu"), torch.Size([2]), torch.half, collections.Counter([30, 80])]
        state = {
            "epoch": 3,
            "plain": plain,
            "model": {f"module.{name}": t for name, t in state.items()},
            "optimizer": moments,
        }
    if form == "views":
        state = {name: torch.stack([-t, t], dim=-1)[..., 1] for name, t in state.items()}
    torch.save(state, tmp_path / "saved")
    assert converted(tmp_path / "saved") == exported


def test_convert_keeps_tensors_of_every_type(tmp_path):
    types = [torch.bool, torch.int8, torch.uint16, torch.int32, torch.float8_e4m3fn, torch.bfloat16, torch.complex64]
    others = {str(dtype): torch.arange(12).to(dtype).view(3, 4)[1:].t() for dtype in types}
    others |= {"parameter": torch.nn.Parameter(torch.rand(2)), "scalar": torch.tensor(2.5), "none": torch.zeros(0, 2)}
    torch.save(Ranker().state_dict(keep_vars=True) | others, tmp_path / "saved")
    converted(tmp_path / "saved")
    assert_equal({name: t for name, t in load_file(tmp_path / "converted").items() if name in others}, others)


def test_convert_reads_a_transposed_table(tmp_path):
    model = dlrm(rows=20_000)
    torch.save({name: t.t().contiguous().t() for name, t in model.state_dict().items()}, tmp_path / "saved")
    shardwright.convert(tmp_path / "saved", model, tmp_path / "converted")
    shardwright.export(model, tmp_path / "exported")
    assert (tmp_path / "converted").read_bytes() == (tmp_path / "exported").read_bytes()


def test_convert_asks_which_of_two_models(tmp_path, exported):
    torch.save({"ema": Ranker().state_dict(), "model": quantized(Ranker()).state_dict()}, tmp_path / "saved")
    with pytest.raises(shardwright.InvalidInputError, match="under 'ema.' and 'model.'; choose one with prefix="):
        converted(tmp_path / "saved")
    assert converted(tmp_path / "saved", prefix="ema.") == exported


def test_convert_from_a_distributed_checkpoint(tmp_path, exported):
    dcp.save({"model": Ranker().state_dict(), "step": 7}, checkpoint_id=tmp_path / "folder")
    assert converted(tmp_path / "folder") == exported


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_convert_runs_no_code_of_its_source(tmp_path, exported):
    trap = MakesAFolder(tmp_path / "ran")
    torch.save(Ranker().state_dict() | {"extra": trap}, tmp_path / "saved")
    with pytest.warns(UserWarning, match="skipped: 'extra' .*mkdir"):
        assert converted(tmp_path / "saved") == exported
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/.metadata").write_bytes(pickle.dumps(trap))
    with pytest.raises(shardwright.InvalidInputError, match="is not the metadata"):
        converted(tmp_path / "folder")
    assert not (tmp_path / "ran").exists()


def repack(path):
    torch.save(Ranker().state_dict(), path.with_name("original"))
    with zipfile.ZipFile(path.with_name("original")) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def truncate(path):
    torch.save(Ranker().state_dict(), path)
    os.truncate(path, path.stat().st_size // 2)


def lose_data(path):
    dcp.save(Ranker().state_dict(), checkpoint_id=path)
    next(path.glob("*.distcp")).unlink()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_bytes(b""), "not a whole archive"),
        (lambda path: path.mkdir(), "has no .metadata"),
        (lambda path: path.write_bytes(pickle.dumps({})), "a pickle, but not one that torch.save wrote"),
        (lambda path: torch.save(Ranker().state_dict() | {"s": torch.eye(2).to_sparse()}, path), "'s' in .* cannot be"),
        (lambda path: torch.jit.script(torch.nn.Linear(1, 1)).save(path), "is a TorchScript program"),
        (lambda path: torch.save(dlrm().state_dict(), path), "has no tensor 'ebc.embedding_bags.user.weight'"),
        (lambda path: torch.save(Ranker("meta").state_dict(), path), "saved from the meta device"),
        (truncate, "not a whole archive"),
        (repack, "was compressed after torch.save"),
        (lose_data, "distcp': No such file"),
    ],
)
def test_convert_refuses(tmp_path, write, message):
    write(tmp_path / "source")
    with pytest.raises(shardwright.InvalidInputError, match=message):
        converted(tmp_path / "source")
    assert not (tmp_path / "converted").exists()


def test_convert_keeps_its_source(tmp_path):
    torch.save(Ranker().state_dict(), tmp_path / "saved")
    shutil.copy(tmp_path / "saved", tmp_path / "copy")
    with pytest.raises(shardwright.InvalidInputError, match="would be overwritten"):
        shardwright.convert(tmp_path / "saved", Ranker("meta"), tmp_path / "saved")
    assert (tmp_path / "saved").read_bytes() == (tmp_path / "copy").read_bytes()
    (tmp_path / "config").write_text(json.dumps(shardwright.describe(Ranker("meta"))))
    with pytest.raises(shardwright.InvalidInputError, match="would be overwritten"):
        shardwright.convert(tmp_path / "saved", tmp_path / "config", tmp_path / "config")


@pytest.mark.parametrize("change", ["replaced", "truncated", "removed"])
@pytest.mark.parametrize("save", [torch.save, lambda state, path: dcp.save(state, checkpoint_id=path)])
def test_convert_never_mixes_two_versions_of_its_source(tmp_path, monkeypatch, save, change):
    for name in ("source", "newer"):
        save(seeded(Ranker(), len(name)).state_dict(), tmp_path / name)
    old, new = (next((tmp_path / name).glob("*.distcp"), tmp_path / name) for name in ("source", "newer"))
    actions = {"replaced": lambda: new.replace(old), "truncated": lambda: os.truncate(old, 99), "removed": old.unlink}
    write = conversion.write_checkpoint

    def change_and_write(*arguments, **options):
        actions[change]()
        return write(*arguments, **options)

    monkeypatch.setattr(conversion, "write_checkpoint", change_and_write)
    with pytest.raises(shardwright.InvalidInputError, match="No such" if change == "removed" else "while it was being"):
        converted(tmp_path / "source")
    assert not (tmp_path / "converted").exists()


CONVERT_BOTH = """
import resource, sys, shardwright
config = {"tables": [{"name": "t", "num_embeddings": 2**20, "embedding_dim": 64}]}
convert = shardwright.convert
before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
for source in ("saved", "folder"):
    convert(source, config, source + ".safetensors")
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print("grew by", peak * 1024 - before)
"""


def test_convert_never_holds_a_table(tmp_path, run):
    state = {"ebc.embedding_bags.t.weight": torch.rand(2**20, 64)}
    torch.save(state, tmp_path / "saved")
    dcp.save(state, checkpoint_id=tmp_path / "folder")
    printed = run(sys.executable, "-c", CONVERT_BOTH, cwd=tmp_path)
    assert int(re.search(r"grew by (\d+)", printed)[1]) < 2**20 * 64 * 4
    assert (tmp_path / "saved.safetensors").read_bytes() == (tmp_path / "folder.safetensors").read_bytes()
    shutil.rmtree(tmp_path)
