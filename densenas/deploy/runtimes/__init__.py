"""One class for each runtime: it builds the network that is timed, and times single layers."""

from densenas.deploy.runtimes.base import Runtime
from densenas.deploy.runtimes.eager import EagerTorch
from densenas.deploy.runtimes.onnx import OnnxRuntime

RUNTIMES: dict[str, Runtime] = {runtime.name: runtime for runtime in (EagerTorch(), OnnxRuntime())}
