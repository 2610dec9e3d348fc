"""Saves the batch of batch.json with the safetensors package, an independent writer.

tools/torchrec-python oracle tests/formats/version_1/make_batch.py
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

save_file(
    {
        "values": np.array([3, 2**32 + 5, 1, -1, 7], np.int64),
        "lengths": np.array([1, 1, 0, 2, 1], np.int32),
        "weights": np.array([1, 1, 0.5, 2, -3], np.float32),
        "stride_per_key": np.array([3, 2], np.int32),
        "inverse_indices": np.array([[0, 1, 2], [0, 0, 1]], np.int64),
    },
    Path(__file__).with_name("batch.safetensors"),
    metadata={"keys": json.dumps(["movie", "history"])},
)
