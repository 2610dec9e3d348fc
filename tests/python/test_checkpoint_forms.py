"""All that PyTorch writes converts to the same bytes as an export, and damage is noticed first."""

import argparse
import collections
import json
import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.ao import quantization

import shardwright
from tests.python.models import Holder, Ranker, assert_equal, batch, dlrm, seeded
from tests.python.torchrun import torchrun

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def converts_exactly(tmp_path):
    shardwright.export(Ranker(), tmp_path / "exported")

    def check(source):
        shardwright.convert(source, Ranker("meta"), tmp_path / "converted")
        return (tmp_path / "converted").read_bytes() == (tmp_path / "exported").read_bytes()

    return check


def with_index(state, path):
    path.mkdir()
    files = {name: f"{i % 2}.safetensors" for i, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in state.items() if files[name] == file}, path / file)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def without_crc(state, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, path)
    finally:
        torch.serialization.set_crc32_options(True)


SAVES = {
    "the first format": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "pickle protocol 5": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "no CRC": without_crc,
    "a whole module": lambda _, path: torch.save({"model": Ranker()}, path),
    "a whole module in the first format": lambda _, path: torch.save(
        Ranker(), path, _use_new_zipfile_serialization=False
    ),
    "a subclass of dict": lambda state, path: torch.save(collections.defaultdict(list, model=state), path),
    "safetensors": save_file,
    "a safetensors index": with_index,
    "Hugging Face": lambda state, path: dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(path))),
}


@pytest.mark.parametrize("form", SAVES)
def test_forms_of_one_process(form, tmp_path, converts_exactly):
    SAVES[form](Ranker().state_dict(), tmp_path / "saved")
    assert converts_exactly(tmp_path / "saved")


@pytest.fixture(scope="module")
def saved_by_ranks(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    result = torchrun(folder, root, Path(__file__).with_name("saving_ranks.py"))
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.parametrize("form", ["ShardedTensor", "DTensor", "DTensor on a grid", "LocalShardsWrapper"])
def test_a_file_from_each_rank(form, saved_by_ranks, converts_exactly):
    files = [saved_by_ranks / f"{form}.{rank}" for rank in (1, 0)]
    assert converts_exactly(files)
    for file in files:
        with pytest.raises(shardwright.InvalidInputError, match="do not cover .* give convert the list"):
            converts_exactly(file)


FOLDERS = [
    "default",
    "a file for each tensor",
    "threads",
    "safetensors",
    "zstd",
    "zstd and safetensors",
    "no collectives",
]


@pytest.mark.parametrize("form", FOLDERS)
def test_a_folder_from_two_ranks(form, saved_by_ranks, converts_exactly):
    assert converts_exactly(saved_by_ranks / form)


@pytest.mark.parametrize("form", ["Hugging Face shards", "Hugging Face consolidated"])
def test_a_hugging_face_folder_from_two_ranks(form, saved_by_ranks, converts_exactly, tmp_path):
    converts_exactly(saved_by_ranks / form)
    expected = {name: tensor for name, tensor in load_file(tmp_path / "exported").items() if tensor.dtype != torch.long}
    assert_equal(load_file(tmp_path / "converted"), expected)


@pytest.mark.parametrize(
    "save", [torch.save, SAVES["the first format"], lambda s, path: dcp.save(s, checkpoint_id=path)]
)
def test_settings_and_numpy_values_are_skipped_with_a_note(save, tmp_path, converts_exactly):
    beside = {"args": argparse.Namespace(lr=0.1), "best": np.float32(0.7), "order": np.arange(3), "path": Path("x")}
    save({"model": Ranker().state_dict()} | beside, tmp_path / "saved")
    with pytest.warns(UserWarning, match="were skipped") as caught:
        assert converts_exactly(tmp_path / "saved")
    assert all(repr(name) in str(caught[0].message) for name in beside)


@pytest.mark.parametrize("form", ["file", "default", "zstd"])
def test_a_flipped_bit_is_refused_or_changes_nothing(form, tmp_path, saved_by_ranks, converts_exactly):
    source = file = tmp_path / "saved"
    if form == "file":
        torch.save(Ranker().state_dict(), source)
    else:
        file = shutil.copytree(saved_by_ranks / form, source) / "__1_0.distcp"
    sound, rng, refusals = file.read_bytes(), random.Random(0), 0
    # The ends have the pickle and the directory.
    for at in [*rng.sample(range(len(sound)), 40), *rng.sample(range(2000), 30), *rng.sample(range(-1200, 0), 60)]:
        damaged = bytearray(sound)
        damaged[at] ^= 1 << rng.randrange(8)
        file.write_bytes(damaged)
        try:
            assert converts_exactly(source), at
        except shardwright.InvalidInputError:
            refusals += 1
    assert refusals > 30


def test_damage_in_a_dense_tensor_is_named_by_every_reader(tmp_path, run, command):
    model = Ranker()
    shardwright.export(model, tmp_path / "model")
    torch.save(model.state_dict(), tmp_path / "saved")
    for file in (tmp_path / "model", tmp_path / "saved"):
        data = bytearray(file.read_bytes())
        data[data.index(model.dense[0].weight.numpy().tobytes())] ^= 1
        file.write_bytes(data)
        with pytest.raises(shardwright.InvalidInputError, match="damaged.*'dense.0.weight'|'dense.0.weight'.*damaged"):
            shardwright.convert(file, model, tmp_path / "converted")
    with pytest.raises(shardwright.InvalidInputError, match="'dense.0.weight'"):
        shardwright.load_dense_layers(model, tmp_path / "model")
    assert "'dense.0.weight'" in run(command, "verify", tmp_path / "model", code=2)


def test_every_type_of_safetensors_survives(tmp_path):
    types = [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.uint64]
    model = Ranker()
    for index, dtype in enumerate(types):
        model.register_buffer(f"matrix{index}", torch.arange(48, dtype=torch.uint8).view(3, 16).view(dtype))
        model.register_buffer(f"vector{index}", torch.arange(8, dtype=torch.uint8).view(dtype))
    shardwright.export(model, tmp_path / "exported")
    for name, tensor in load_file(tmp_path / "exported").items():
        if name in model._buffers:
            assert (tensor.dtype, tensor.shape) == (model._buffers[name].dtype, model._buffers[name].shape)
            assert_equal(tensor.view(torch.uint8), model._buffers[name].view(torch.uint8))
    for save in (torch.save, save_file):
        save(model.state_dict(), tmp_path / "saved")
        shardwright.convert(tmp_path / "saved", model, tmp_path / "converted")
        assert (tmp_path / "converted").read_bytes() == (tmp_path / "exported").read_bytes()


def test_a_type_that_pytorch_lacks_is_copied(tmp_path):
    save_file(Ranker().state_dict() | {"six": torch.arange(3, dtype=torch.uint8)}, tmp_path / "saved")
    data = (tmp_path / "saved").read_bytes()
    size, edited = int.from_bytes(data[:8], "little"), b'"dtype":"F6_E2M3","shape":[4]'
    header = data[8 : 8 + size].replace(b'"dtype":"U8","shape":[3]', edited)
    (tmp_path / "saved").write_bytes(len(header).to_bytes(8, "little") + header + data[8 + size :])
    shardwright.convert(tmp_path / "saved", Ranker("meta"), tmp_path / "converted")
    written = (tmp_path / "converted").read_bytes()
    size = int.from_bytes(written[:8], "little")
    entry = json.loads(written[8 : 8 + size])["six"]
    assert (entry["dtype"], entry["shape"]) == ("F6_E2M3", [4])
    assert written[8 + size :][slice(*entry["data_offsets"])] == bytes([0, 1, 2])


def packed(seed, qconfig):
    with warnings.catch_warnings(action="ignore"):
        return quantization.quantize_dynamic(seeded(dlrm(), seed), {torch.nn.Linear: getattr(quantization, qconfig)})


@pytest.mark.parametrize(
    "qconfig", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig", "float16_dynamic_qconfig"]
)
def test_packed_layers_survive_export_and_convert(qconfig, tmp_path):
    trained, inputs = packed(1, qconfig), (torch.rand(6, 4), batch(keys=["user", "movie", "history"]))
    shardwright.export(trained, tmp_path / "exported")
    torch.save(trained.state_dict(), tmp_path / "saved")
    for source in ("saved", "exported"):
        shardwright.convert(tmp_path / source, shardwright.describe(tmp_path / "exported"), tmp_path / "converted")
        assert (tmp_path / "converted").read_bytes() == (tmp_path / "exported").read_bytes()
    model, _ = shardwright.shard_quant_model(packed(2, qconfig), checkpoint=tmp_path / "exported")
    shardwright.load_dense_layers(model, tmp_path / "exported")
    assert_equal(model(*inputs), shardwright.shard_quant_model(trained)[0](*inputs))


def test_what_cannot_be_kept_or_loaded_is_refused_by_name(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        model = quantization.quantize_dynamic(Holder(ebc=Ranker().ebc, lstm=torch.nn.LSTM(2, 2)), {torch.nn.LSTM})
    with pytest.raises(shardwright.InvalidInputError, match="'lstm._all_weight_values.0.param' .* TorchScript object"):
        shardwright.export(model, tmp_path / "model")
    shardwright.export(Holder(ebc=Ranker().ebc, head=torch.nn.Linear(2, 2)), tmp_path / "model")
    with pytest.raises(shardwright.InvalidInputError, match="lacks 7 of the model's entries, such as 'dense.0.weight'"):
        shardwright.load_dense_layers(Ranker(), tmp_path / "model")
    with pytest.raises(shardwright.InvalidInputError, match=r"'head.weight' .* not a tensor of shape \[3, 2\]"):
        shardwright.load_dense_layers(Holder(head=torch.nn.Linear(2, 3)), tmp_path / "model")
