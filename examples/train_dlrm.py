"""Trains TorchRec's DLRM on made-up clicks, and saves it for serve_dlrm.cc: python train_dlrm.py FOLDER"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.dlrm import DLRM

import shardwright

ROWS = {"user": 200, "movie": 100, "history": 100}
DIM = 16
DENSE_FEATURES = 4


class DenseHalf(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """All of a DLRM that comes after the lookups."""

    def __init__(self, dlrm: DLRM) -> None:
        super().__init__()
        self.bottom, self.interaction, self.top = dlrm.dense_arch, dlrm.inter_arch, dlrm.over_arch

    def forward(self, dense: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.top(self.interaction(self.bottom(dense), pooled.reshape(-1, len(ROWS), DIM)))
        return logits


def sample(size: int) -> tuple[torch.Tensor, KeyedJaggedTensor, torch.Tensor]:
    """Dense features, sparse features and clicks. People click on movies with even ids."""
    lengths = torch.cat([torch.ones(2 * size, dtype=torch.long), torch.randint(10, (size,))])
    counts = lengths.view(len(ROWS), size).sum(dim=1).tolist()
    ids = [torch.randint(rows, (count,)) for rows, count in zip(ROWS.values(), counts, strict=True)]
    features = KeyedJaggedTensor(list(ROWS), torch.cat(ids), lengths=lengths)
    return torch.rand(size, DENSE_FEATURES), features, (ids[1] % 2 == 0).float()


def train() -> DLRM:
    tables = [EmbeddingBagConfig(rows, DIM, name, feature_names=[name]) for name, rows in ROWS.items()]
    model = DLRM(EmbeddingBagCollection(tables), DENSE_FEATURES, [DIM], [DIM, 1])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(100):
        dense, features, clicks = sample(128)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(dense, features).squeeze(1), clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"The last batch's loss is {loss.item():.4f}.")
    return model.eval()


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model = train()

    # The tables go to Shardwright, with their traffic for its planner, and the rest to TorchScript.
    traffic = shardwright.profile(sample(128)[1] for _ in range(10))
    shardwright.export(model, folder / "model.safetensors", profile=traffic)
    example = (torch.rand(2, DENSE_FEATURES), torch.rand(2, len(ROWS) * DIM))
    torch.jit.save(torch.jit.trace(DenseHalf(model), example), folder / "dense.pt")

    # A request, and what TorchRec's own quantized model answers.
    dense, features, _ = sample(8)
    shardwright.save_batch(features, folder / "features.safetensors")
    with torch.no_grad():
        logits = quantize_inference_model(model)(dense, features)
    save_file({"dense": dense, "logits": logits}, folder / "request.safetensors")


if __name__ == "__main__":
    main()
