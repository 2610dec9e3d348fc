"""Saves the safetensors files here from docs/formats.md alone, with independent writers.

tools/torchrec-python oracle tests/formats/version_1/make_tensors.py
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

HERE = Path(__file__).parent
MOVIE, USER, QUERY = "ebc.embedding_bags.movie", "ebc.embedding_bags.user", "ec.embeddings.query"

# Row r holds 100 r + codes, which each table's type stores exactly.
CODES = {MOVIE: np.array([0, 1, 2, 255]), USER: np.array([0, 1, 2, 3, 15]), QUERY: np.array([0, 1])}
BIASES = {table: 100 * np.arange(rows)[:, None] for table, rows in {MOVIE: 8, USER: 3, QUERY: 4}.items()}
PACKED = {MOVIE: [0, 1, 2, 255], USER: [0x10, 0x32, 0x0F]}
OTHERS = {f"{USER}.index_remapping": np.array([2, -1, 0, 1, 1, -1], np.int32), "dense.bias": np.ones(2, np.float32)}


def floats(table):
    return (BIASES[table] + CODES[table]).astype(np.float32)


def stored(table):
    if table == QUERY:
        return {"weight": floats(table).astype(np.float16).view(np.uint8)}
    biases = BIASES[table].astype(np.float16)
    codes = np.tile(np.array(PACKED[table], np.uint8), (len(biases), 1))
    return {"weight_qscale": np.ones_like(biases), "weight_qbias": biases, "weight": codes}


def unsplit(table):
    rows = np.hstack([part.view(np.uint8) for part in stored(table).values()])
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % 16)))


def checksum(data):
    command = [Path(os.environ["SHARDWRIGHT_ENV"], "bin/xxhsum"), "-H3"]
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout.split()[0][-8:].decode()


def save_checkpoints():
    save_file({f"{table}.weight": floats(table) for table in CODES} | OTHERS, HERE / "float.safetensors")

    tensors = {f"{table}.weight": unsplit(table) for table in CODES} | OTHERS
    config = json.dumps({"modules": json.loads((HERE / "served_config.json").read_text())["modules"]})
    checksums = {
        "version": 1,
        "block_bytes": 2**19,
        "metadata": {"shardwright.config": checksum(config.encode())},
        "tensors": {name: checksum(tensor.tobytes()) for name, tensor in tensors.items()},
    }
    metadata = {"shardwright.config": config, "shardwright.checksums": json.dumps(checksums)}
    save_file(tensors, HERE / "quantized.safetensors", metadata=metadata)

    tensors = {f"{table}.{name}": part for table in CODES for name, part in stored(table).items()} | OTHERS
    files = {name: f"split-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, HERE / file)
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": files}
    (HERE / "split.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def save_batch():
    """That of batch.json."""
    tensors = {
        "values": np.array([3, 2**32 + 5, 1, -1, 7], np.int64),
        "lengths": np.array([1, 1, 0, 2, 1], np.int32),
        "weights": np.array([1, 1, 0.5, 2, -3], np.float32),
        "stride_per_key": np.array([3, 2], np.int32),
        "inverse_indices": np.array([[0, 1, 2], [0, 0, 1]], np.int64),
    }
    save_file(tensors, HERE / "batch.safetensors", metadata={"keys": json.dumps(["movie", "history"])})


def save_outputs():
    """For the bags history [0, 7], [3]; user [0, 1], [3]; query [], [3, 1]."""
    movie, user = floats(MOVIE), floats(USER)
    tensors = {
        "ebc/history": np.stack([movie[0] + movie[7], movie[3]]),
        "ebc/user": np.stack([user[2] / 2, user[1]]),
        "ec/query": floats(QUERY)[[3, 1]],
        "ec/query.lengths": np.array([0, 2], np.int64),
    }
    save_file(tensors, HERE / "outputs.safetensors", metadata={"keys": json.dumps(list(tensors)[:3])})


save_checkpoints()
save_batch()
save_outputs()
