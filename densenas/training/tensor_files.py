"""Models and checkpoints on disk: safetensors, with all else as JSON in its metadata."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from densenas.errors import DenseNASError
from densenas.files import atomic
from densenas.stored import check_header, foreign, header


def write_tensors(
    path: Path, kind: str, content: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    """A tensor that has several names, as tied weights have, is stored under the first."""
    first: dict[object, str] = {}
    tied, copies = {}, {}
    for name, x in tensors.items():
        stored = first.setdefault((x.device, x.data_ptr(), x.dtype, x.shape, x.stride()), name)
        if stored == name:  # A copy, since safetensors refuses views.
            copies[name] = x.detach().cpu().contiguous().clone()
        else:
            tied[name] = stored
    content = header(kind) | content | ({"tied": tied} if tied else {})
    with atomic(path) as partial:
        partial.write_bytes(save(copies, {"densenas": json.dumps(content)}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            content = json.loads((file.metadata() or {}).get("densenas", "null"))
            check_header(content, kind, path)
            names = {name: name for name in file.keys()} | content.pop("tied", {})  # noqa: SIM118
            return content, {name: file.get_tensor(at).clone() for name, at in names.items()}
    except (SafetensorError, json.JSONDecodeError):
        with path.open("rb") as raw:
            start = raw.read(10)
        # A safetensors file opens with eight bytes of length, and then a JSON object.
        if b'{"'.startswith(start[8:]) and not any(start[4:8]):
            raise DenseNASError(
                f"{path} is truncated or damaged. Copy the {kind} again, or delete it."
            ) from None
        raise foreign(path, kind) from None


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Stores nested dicts and lists of tensors and JSON values."""
    tensors: dict[str, Tensor] = {}

    def pack(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value
            return {"tensor": name}
        if isinstance(value, dict):  # as pairs, since optimisers' keys are numbers
            return {"items": [[key, pack(item, f"{name}/{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return [pack(item, f"{name}/{index}") for index, item in enumerate(value)]
        return value

    write_tensors(path, "checkpoint", {"state": pack(state, "state")}, tensors)


def load_checkpoint(path: Path) -> dict[str, Any]:
    content, tensors = read_tensors(path, "checkpoint")

    def unpack(value: Any) -> Any:
        if isinstance(value, list):
            return [unpack(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            return tensors[value["tensor"]]
        return {key: unpack(item) for key, item in value["items"]}

    return unpack(content["state"])
