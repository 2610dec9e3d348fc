"""What a sharded collection has in `embedding_bags` or `embeddings`, where TorchRec's has a module for each table."""

from dataclasses import dataclass
from typing import Any, NoReturn

from shardwright._errors import InvalidInputError
from shardwright._torch.ties import DenseTie


@dataclass(frozen=True)
class TableHandle:
    name: str  # "<module path>/<name>"
    num_embeddings: int
    embedding_dim: int
    _tie: DenseTie | None

    @property
    def weight(self) -> Any:
        if self._tie is None:
            raise InvalidInputError(
                f"table {self.name!r} is quantized and sharded, so it has no weight to read. To keep one, tie it to "
                "the model before sharding: `model.item_weight = table.weight`. It then stays as floats, and follows "
                "updates and reloads"
            )
        return self._tie.tensor

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise InvalidInputError(
            f"table {self.name!r} is sharded, so it cannot be called by itself; call its collection"
        )
