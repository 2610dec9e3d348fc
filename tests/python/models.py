"""Small TorchRec models with seeded weights, batches for them, and the comparison of their outputs."""

import copy

import torch
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.inference import modules as torchrec_inference
from torchrec.models.dlrm import DLRM
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias_for_types

import shardwright

set_propogate_device(True)  # Or TorchRec's sharding looks for a GPU driver.

ROWS = 50
LONGEST_BAG = 5
KEYS = ["user", "movie", "history", "rated", "query", "clicks", "unused"]
# Values and weights are within 1, so a bag's sum of |weight| x (|code x scale| + |bias|) is at most 5 x 3. Both sides
# round once or twice for each id, by 2^-24 of that.
TOLERANCE = 2 * 2 * LONGEST_BAG * 15 * 2**-24


def bags(name, dim=32, features=None, rows=ROWS, **fields):
    return EmbeddingBagConfig(rows, dim, name, feature_names=features or [name], **fields)


def seeded(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if not parameter.is_meta:
            parameter.data.uniform_(-1, 1, generator=generator)
    return model.eval()


class Holder(torch.nn.Module):
    def __init__(self, **modules):
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)


class Ranker(torch.nn.Module):
    """Every kind of collection. SUM and MEAN alternate, so TorchRec's quantized module has another column order."""

    def __init__(self, device="cpu"):
        super().__init__()
        device = torch.device(device)
        tables = [
            bags("user"),
            bags("movie", 64, ["movie", "history"], pooling=PoolingType.MEAN),
            bags("watched", 48, ["history"]),
        ]
        self.ebc = EmbeddingBagCollection(tables, device=device)
        self.weighted = EmbeddingBagCollection([bags("rated")], is_weighted=True, device=device)
        inner = EmbeddingBagCollection([bags("words", 32, ["query", "user"])], is_weighted=True, device=device)
        positions = PositionWeightedModuleCollection({"query": LONGEST_BAG}, device)
        self.text = Holder(positions=FeatureProcessedEmbeddingBagCollection(inner, positions))
        viewed = EmbeddingConfig(ROWS, 32, "viewed", feature_names=["clicks", "movie"])
        self.ec = EmbeddingCollection([viewed], device=device, need_indices=True)
        self.dense = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.BatchNorm1d(3))
        seeded(self)

    def forward(self, features):
        outputs = {}
        for name in ("ebc", "weighted", "text.positions", "ec"):
            outputs |= {f"{name}/{key}": value for key, value in flatten(self.get_submodule(name)(features)).items()}
        return outputs


def flatten(output):
    """A collection's output as tensors by name."""
    if isinstance(output, KeyedTensor):
        return output.to_dict()
    parts = {"": "values", ".lengths": "lengths", ".ids": "weights_or_none"}
    return {name + suffix: getattr(jagged, part)() for name, jagged in output.items() for suffix, part in parts.items()}


def dlrm(device="cpu", rows=ROWS):
    tables = [bags(name, 64, rows=rows) for name in ("user", "movie", "history")]
    torch.manual_seed(0)
    return DLRM(EmbeddingBagCollection(tables, device=torch.device(device)), 4, [8, 64], [16, 1]).eval()


def batch(seed=0, samples=6, keys=KEYS, dtype=torch.int64):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(LONGEST_BAG + 1, (len(keys) * samples,), generator=generator, dtype=dtype)
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=generator, dtype=dtype)
    return KeyedJaggedTensor(keys, ids, torch.rand(len(ids), generator=generator), lengths)


def quantized(model, split=False, **options):
    """A copy that TorchRec has quantized, and not sharded: the oracle."""
    model = copy.deepcopy(model)
    if split:
        types = [EmbeddingBagCollection, EmbeddingCollection]
        quant_prep_enable_quant_state_dict_split_scale_bias_for_types(model, types)
    return torchrec_inference.quantize_inference_model(model, **options)


def plain_state(model):
    """A state_dict without TorchRec's kernel bookkeeping and tensor wrappers."""
    return {name: getattr(t, "elem", t) for name, t in model.state_dict().items() if ".tbes." not in name}


def assert_close(actual, expected, tolerance=TOLERANCE):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def assert_equal(actual, expected):
    assert_close(actual, expected, 0)


def exact(model, world_size=2, **options):
    """Sharded in FP32, so that the float model is the oracle."""
    return shardwright.shard_quant_model(model, world_size, **{"quantization_dtype": "FP32"} | options)[0]
