"""The types that tables are stored in, and that outputs have, under their many names."""

from collections.abc import Mapping

from shardwright._config import Config, TableIndex, list_tables
from shardwright._errors import InvalidInputError

_SYNONYMS = {
    "QINT8": "INT8",
    "QUINT8": "INT8",
    "QUINT4X2": "INT4",
    "QUINT2X4": "INT2",
    "FLOAT16": "FP16",
    "BFLOAT16": "BF16",
    "FLOAT32": "FP32",
}


def _name_among(dtype: object, allowed: tuple[str, ...], argument: str) -> str:
    """`dtype` is a torch.dtype, a TorchRec DataType, or a word."""
    word = str(getattr(dtype, "value", dtype)).removeprefix("torch.").upper()
    name = _SYNONYMS.get(word, word)
    if name not in allowed:
        raise InvalidInputError(f"{argument} is {dtype}, but must be one of {', '.join(allowed)}, or its torch.dtype")
    return name


def stored_type(dtype: object, argument: str) -> str:
    return _name_among(dtype, ("INT8", "INT4", "INT2", "FP16", "FP32"), argument)


def output_type(dtype: object) -> str:
    return _name_among(dtype, ("FP32", "FP16", "BF16"), "output_dtype").lower()


def set_stored_types(config: Config, for_all: object, per_table: Mapping[str, object]) -> None:
    if for_all is not None:
        for _, table in list_tables(config):
            table["data_type"] = stored_type(for_all, "quantization_dtype")
    tables = TableIndex(config)
    for key in sorted(per_table, key=lambda key: "/" in key):  # A full name wins over a bare one.
        for table in tables.find(key, "per_table_weight_dtype"):
            table["data_type"] = stored_type(per_table[key], f"per_table_weight_dtype[{key!r}]")


def state_stored_types(config: Config) -> None:
    for _, table in list_tables(config):
        table.setdefault("data_type", "INT8")
