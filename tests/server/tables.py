"""A small model of whole numbers, its versions and updates on disk, and what it must answer."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

ROWS, DIM = 64, 4
KEYS = ["user", "item", "seen"]
HOT_IDS = [1, 40]  # Updates change these. They lie in both shards of "item".
TENSORS = {
    "user": "ebc.embedding_bags.user.weight",
    "item": "ebc.embedding_bags.item.weight",
    "seen": "ec.embeddings.seen.weight",
}
PLAN = {
    "plan": {
        "ebc": {
            "user": {"sharding_type": "table_wise", "ranks": [0]},
            "item": {"sharding_type": "row_wise", "ranks": [0, 1]},
        },
        "ec": {"seen": {"sharding_type": "table_wise", "ranks": [1]}},
    }
}
BAGS = {"user": [[1], [2**62 + 3]], "item": [[1, 40, 7], []], "seen": [[40], [1, 2]]}


def weights(version, updates=0, rows=ROWS):
    """A hot row differs in every state. Sums of three are exact in any order, up to version 5,000."""
    tables = {}
    for index, key in enumerate(KEYS):
        tables[key] = np.arange(rows * DIM, dtype=np.float32).reshape(rows, DIM) + 1000 * version + 300 * index
        tables[key][HOT_IDS, 0] += updates
    return tables


def write_checkpoint(command, path, version, rows=ROWS):
    def table(name, **fields):
        return {"name": name, "num_embeddings": rows, "embedding_dim": DIM, "data_type": "FP32", **fields}

    modules = [
        {"tables": [table("user", id_map={"kind": "modulo"}), table("item")]},
        {"path": "ec", "kind": "EmbeddingCollection", "tables": [table("seen")]},
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps({"modules": modules}))
        save_file({TENSORS[key]: table for key, table in weights(version, 0, rows).items()}, Path(scratch, "floats"))
        arguments = [command, "quantize", "config.json", "--weights", "floats", "-o", path]
        subprocess.run(arguments, cwd=scratch, check=True, capture_output=True)


def write_version(command, folder, version, rows=ROWS, plan=None):
    draft = folder / f".{version}"
    write_checkpoint(command, draft / "model.safetensors", version, rows)
    if plan:
        (draft / "plan.json").write_text(json.dumps(plan))
    draft.rename(folder / str(version))


def update_path(folder, version, update):
    (folder / f"{version}/updates").mkdir(exist_ok=True)
    return folder / f"{version}/updates/{update}.safetensors"


def write_update(folder, version, update):
    tensors = {}
    for key, table in weights(version, update).items():
        tensors |= {f"{key}.ids": np.array(HOT_IDS), f"{key}.rows": table[HOT_IDS]}
    save_file(tensors, folder / ".update")
    os.replace(folder / ".update", update_path(folder, version, update))


def flip_a_bit(path, key):
    """In the first row of that table."""
    content = bytearray(path.read_bytes())
    length = int.from_bytes(content[:8], "little")
    content[8 + length + json.loads(content[8 : 8 + length])[TENSORS[key]]["data_offsets"][0]] ^= 1
    path.write_bytes(content)


def tensor(name, data, datatype="INT64"):
    return {"name": name, "datatype": datatype, "shape": list(np.shape(data)), "data": data}


def arrays(bags=BAGS):
    every = [bag for own in bags.values() for bag in own]
    return {"values": [id_ for bag in every for id_ in bag], "lengths": [len(bag) for bag in every]}


def request(bags=BAGS, **parameters):
    return {"inputs": [tensor(name, data) for name, data in arrays(bags).items()], "parameters": parameters}


def expected(version, updates=0, bags=BAGS, rows=ROWS):
    tables = weights(version, updates, rows)
    pooled = {
        f"ebc/{key}": [value for bag in bags[key] for value in tables[key][[i % rows for i in bag]].sum(0).tolist()]
        for key in ("user", "item")
    }
    seen = tables["seen"][[id_ for bag in bags["seen"] for id_ in bag]]
    return pooled | {"ec/seen": seen.ravel().tolist(), "ec/seen.lengths": [len(bag) for bag in bags["seen"]]}


def outputs_of(answer):
    return {output["name"]: np.float32(output["data"]).tolist() for output in answer["outputs"]}


def infer(server, body=None, headers=None):
    return server.call(f"/v2/models/{server.name}/infer", request() if body is None else body, headers)


def state_of(answer, rows=ROWS):
    """The version and the updates of an answer to `request()`, which must be those of one state throughout."""
    outputs, version = outputs_of(answer), int(answer["model_version"])
    updates = round(outputs["ebc/user"][0] - expected(version)["ebc/user"][0])
    assert outputs == expected(version, updates, rows=rows), f"the answer mixes states: {answer}"
    return version, updates


def served_state(server, rows=ROWS):
    status, answer = infer(server)
    assert status == 200, answer
    return state_of(answer, rows)
