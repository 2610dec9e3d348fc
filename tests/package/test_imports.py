"""The package's modules import each other one way only, inside functions too."""

import ast
import graphlib


def test_there_is_no_circle(root):
    imports = {}
    for file in (root / "python/shardwright").rglob("*.py"):
        name = ".".join(file.relative_to(root / "python").with_suffix("").parts)
        imports[name] = {
            node.module for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)
        }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("shardwright._errors") < order.index("shardwright._torch.sharding")
