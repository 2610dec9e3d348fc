"""The parts of TorchRec that are used. A model in plain PyTorch needs none, so TorchRec may be missing.

Each name is then an empty class, of which nothing is an instance.
"""

import importlib
import importlib.util
from typing import Any

_IS_INSTALLED = importlib.util.find_spec("torchrec") is not None


def _find(module: str, name: str) -> Any:
    """An older TorchRec lacks some too."""
    found = importlib.import_module(f"torchrec.{module}") if _IS_INSTALLED else None
    return getattr(found, name) if hasattr(found, name) else type(name, (), {})


DataType: Any = _find("types", "DataType")
JaggedTensor: Any = _find("sparse.jagged_tensor", "JaggedTensor")
KeyedJaggedTensor: Any = _find("sparse.jagged_tensor", "KeyedJaggedTensor")
KeyedTensor: Any = _find("sparse.jagged_tensor", "KeyedTensor")
maybe_td_to_kjt: Any = _find("sparse.tensor_dict", "maybe_td_to_kjt")
KTRegroupAsDict: Any = _find("modules.regroup", "KTRegroupAsDict")
ShardedModule: Any = _find("distributed.types", "ShardedModule")
DEFAULT_SHARDERS: Any = _find("inference.modules", "DEFAULT_SHARDERS") if _IS_INSTALLED else []

BagCollection: Any = _find("modules.embedding_modules", "EmbeddingBagCollection")
BagCollectionInterface: Any = _find("modules.embedding_modules", "EmbeddingBagCollectionInterface")
SequenceCollection: Any = _find("modules.embedding_modules", "EmbeddingCollection")
SequenceCollectionInterface: Any = _find("modules.embedding_modules", "EmbeddingCollectionInterface")
FusedBagCollection: Any = _find("modules.fused_embedding_modules", "FusedEmbeddingBagCollection")
FusedSequenceCollection: Any = _find("modules.fused_embedding_modules", "FusedEmbeddingCollection")
QuantBagCollection: Any = _find("quant.embedding_modules", "EmbeddingBagCollection")
QuantSequenceCollection: Any = _find("quant.embedding_modules", "EmbeddingCollection")

ProcessedBagCollection: Any = _find("modules.fp_embedding_modules", "FeatureProcessedEmbeddingBagCollection")
QuantProcessedBagCollection: Any = _find("quant.embedding_modules", "FeatureProcessedEmbeddingBagCollection")
FeatureProcessorDictWrapper: Any = _find("modules.fp_embedding_modules", "FeatureProcessorDictWrapper")
PositionWeightedModule: Any = _find("modules.feature_processor_", "PositionWeightedModule")
PositionWeightedModuleCollection: Any = _find("modules.feature_processor_", "PositionWeightedModuleCollection")

ManagedCollisionWrapper: Any = _find("modules.mc_embedding_modules", "BaseManagedCollisionEmbeddingCollection")
QuantManagedBagCollection: Any = _find("quant.embedding_modules", "QuantManagedCollisionEmbeddingBagCollection")
QuantManagedSequenceCollection: Any = _find("quant.embedding_modules", "QuantManagedCollisionEmbeddingCollection")
ManagedCollisionCollection: Any = _find("modules.mc_modules", "ManagedCollisionCollection")
ManagedCollisionModule: Any = _find("modules.mc_modules", "ManagedCollisionModule")
MCHManagedCollisionModule: Any = _find("modules.mc_modules", "MCHManagedCollisionModule")
HashZchManagedCollisionModule: Any = _find("modules.hash_mc_modules", "HashZchManagedCollisionModule")
GenericITEPModule: Any = _find("modules.itep_modules", "GenericITEPModule")

# The names of attributes of its quantized modules.
PRUNED_ROWS: Any = str(_find("quant.embedding_modules", "MODULE_ATTR_EMB_CONFIG_NAME_TO_NUM_ROWS_POST_PRUNING_DICT"))
SPLITS_SCALE_AND_BIAS: Any = str(_find("quant.embedding_modules", "MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS"))
