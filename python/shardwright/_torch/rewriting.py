"""Changes to an exported program that make its compiled code faster, and leave its values as they are."""

from typing import Any

import torch

aten = torch.ops.aten

# Each slice is a loop to compile, and a short one saves nothing.
_MOST_SLICES, _LEAST_MEAN_SLICE = 128, 4
_READS = (aten.select.int, aten.lift_fresh_copy.default, aten.detach_.default)


def store_weights_by_column(program: Any) -> None:
    """MKL otherwise transposes a linear layer's weight in every call, which is a fifth of the time of 32 samples."""
    names = program.graph_signature.inputs_to_parameters
    for node in program.graph.nodes:
        is_weight = all(user.target is aten.linear.default and user.args[1] is node for user in node.users)
        if node.name in names and node.users and is_weight:
            by_column = program.state_dict[names[node.name]].detach().t().contiguous().t()
            program.state_dict[names[node.name]] = torch.nn.Parameter(by_column, requires_grad=False)


def copy_fixed_indices_as_slices(program: Any) -> None:
    """DLRM takes a triangle of its interactions as `x[:, rows, columns]`. Inductor would check both indices of every
    element, in a third of the time of a small DLRM. The triangle's rows are contiguous, so they can be copied."""
    graph = program.graph
    for node in graph.find_nodes(op="call_function", target=aten.index.Tensor):
        if slices := _slices_of(program, node):
            with graph.inserting_before(node):
                flat = graph.call_function(aten.flatten.using_ints, (node.args[0], -2))
                parts = [graph.call_function(aten.slice.Tensor, (flat, -1, begin, end)) for begin, end in slices]
                joined = graph.call_function(aten.cat.default, (parts, -1))
            node.replace_all_uses_with(joined, propagate_meta=True)
            graph.erase_node(node)
    program.graph_module.recompile()


def _slices_of(program: Any, node: Any) -> list[list[int]]:
    """Of the last two dimensions, flattened. Empty unless fixed vectors index just those, within their bounds."""
    source, indices = node.args
    shape = source.meta["val"].shape
    if not 2 <= len(indices) == len(shape) or any(indices[:-2]) or not all(type(size) is int for size in shape[-2:]):
        return []
    rows, columns = (_fixed_value(program, index) for index in indices[-2:])
    if rows is None or columns is None or rows.dim() != 1 or rows.shape != columns.shape:
        return []
    slices: list[list[int]] = []
    for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
        if not (0 <= row < shape[-2] and 0 <= column < shape[-1]):
            return []
        place = row * shape[-1] + column
        if not slices or slices[-1][1] != place:
            slices.append([place, place])
        slices[-1][1] += 1
    return slices if len(slices) <= min(_MOST_SLICES, len(rows) // _LEAST_MEAN_SLICE) else []


def _fixed_value(program: Any, node: Any) -> torch.Tensor | None:
    """That of an int64 buffer or constant, or of a part of one, to which nothing can write."""
    if not isinstance(node, torch.fx.Node) or node.meta["val"].dtype != torch.int64 or not _is_only_read(node):
        return None
    if node.op == "placeholder":
        signature = program.graph_signature
        name = {**signature.inputs_to_buffers, **signature.inputs_to_lifted_tensor_constants}.get(node.name)
        return {**program.state_dict, **program.constants}.get(name)
    whole = _fixed_value(program, node.args[0]) if node.target in _READS and len(node.all_input_nodes) == 1 else None
    return None if whole is None else node.target(whole.clone(), *node.args[1:])


def _is_only_read(node: Any) -> bool:
    return all(
        user.target is aten.index.Tensor or (user.target in _READS and _is_only_read(user)) for user in node.users
    )
