"""Names the sources of a junction after what made them."""

import operator
from collections import Counter

from torch import fx, nn


def source_names(sources: list[fx.Node], root: nn.Module) -> list[str]:
    seen: Counter[str] = Counter()
    names = []
    for source in sources:
        name = _name(source, root)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names


def _name(node: fx.Node, root: nn.Module) -> str:
    if node.op in ("placeholder", "get_attr"):
        return str(node.target)
    if node.op == "call_module":
        weights = root.get_submodule(str(node.target)).parameters()
        if any(weight.ndim > 1 for weight in weights):
            return str(node.target)
    if "call" not in node.meta:  # A choice, such as between a tensor and the same, padded.
        options = [option for option in node.all_input_nodes if _is_tensor(option)]
        return _name(options[0], root) if options else "choice"
    whole = node.args[0] if node.args else None
    if node.target is operator.getitem and isinstance(whole, fx.Node):
        part = f"[{node.args[1]}]" if isinstance(node.args[1], int | str) else ""
        return _name(whole, root) + part
    tensors = [argument for argument in node.all_input_nodes if _is_tensor(argument)]
    if len(tensors) == 1:
        return _name(tensors[0], root)
    if node.op == "call_module":
        return str(node.target)
    operation = getattr(node.target, "__name__", str(node.target)).strip("_")
    return f"{node.meta['call'].scope}.{operation}".lstrip(".")


def _is_tensor(node: fx.Node) -> bool:
    if "call" not in node.meta:
        return any(map(_is_tensor, node.all_input_nodes))
    return node.meta["call"].shape is not None and node.op != "get_attr"
