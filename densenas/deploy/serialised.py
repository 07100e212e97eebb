"""An ONNX model as bytes, with its weights in a second file where protobuf cannot hold them."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from densenas.files import atomic

MOST_BYTES = 2**31 - 2**26
"""Of weights in one file. Protobuf's limit is 2 GB, and the nodes need some of it."""
_WEIGHTS = "weights"


class SerialisedModel(bytes):
    folder: TemporaryDirectory[str] | None = None
    """Has the weights, if they are external. It lasts as long as this object."""
    recipe: Any = None
    """How `onnx_graph` made it."""


def weights_folder(graph: bytes) -> str:
    """Empty for a graph that holds its weights."""
    folder = getattr(graph, "folder", None)
    return folder.name if folder else ""


def serialised(model: Any, most_bytes: int | None = None) -> SerialisedModel:
    """Of an `onnx_ir.Model`, without the exporters' notes, which name the user's files."""
    import onnx_ir as ir

    folder, weights = None, [value.const_value for value in model.graph.initializers.values()]
    if sum(weight.nbytes for weight in weights) > (most_bytes or MOST_BYTES):
        folder = TemporaryDirectory()
        ir.external_data.unload_from_model(model, folder.name, _WEIGHTS, size_threshold_bytes=1024)
    else:
        ir.external_data.load_to_model(model)
    _clear_notes(proto := ir.to_proto(model))
    graph = SerialisedModel(proto.SerializeToString())
    graph.folder = folder
    return graph


def editable(graph: bytes) -> Any:
    """An `onnx_ir.Model`. It reads external weights only for as long as `graph` lasts."""
    import onnx
    import onnx_ir as ir

    model = ir.from_proto(onnx.load_from_string(graph))
    ir.external_data.set_base_dir(model.graph, weights_folder(graph))
    return model


def write_graph(graph: bytes, path: Path) -> None:
    """External weights go beside it, as `model.onnx.data`."""
    import onnx

    with atomic(path) as partial:
        if folder := weights_folder(graph):
            proto, data = onnx.load_from_string(graph), path.with_name(f"{path.name}.data")
            for entry in (e for tensor in proto.graph.initializer for e in tensor.external_data):
                entry.value = data.name if entry.key == "location" else entry.value
            with atomic(data) as partial_data:
                shutil.copyfile(Path(folder, _WEIGHTS), partial_data)
            graph = proto.SerializeToString()  # Only now, as the folder goes with the old one.
        partial.write_bytes(graph)


def _clear_notes(part: Any) -> None:
    for field in part.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            part.ClearField(field.name)
        elif field.message_type and not hasattr(value := getattr(part, field.name), "DESCRIPTOR"):
            for inner in value:
                _clear_notes(inner)
        elif field.message_type and part.HasField(field.name):
            _clear_notes(value)
