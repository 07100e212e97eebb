"""What `accelerate` and `export(int8=)` are asked for."""

from typing import Annotated, Literal

from pydantic import Field

from densenas.quality.measure import Kind
from densenas.shrinking.search.floor import FloorSettings


class AccelerationOptions(FloorSettings):
    runtime: Literal["onnx", "openvino"] = "onnx"
    cpu: Literal["vnni", "arm"] | None = None
    """The file need only be right on such a CPU, so its weights get their eighth bit."""
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """On which files are timed. One is the steadiest, and measures the work of each core."""
    outputs: Kind | None = None
    samples: Annotated[int, Field(ge=1, le=10**7)] = 512
    input_size: str | None = None
    time_limit: Annotated[float, Field(gt=0)] | None = None
    seed: int = 0
