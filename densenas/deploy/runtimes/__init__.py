"""One class for each runtime: it builds the network that is timed, and times single layers."""

from densenas.deploy.runtimes.base import Runtime
from densenas.deploy.runtimes.eager import EagerTorch
from densenas.deploy.runtimes.onnx import OnnxRuntime
from densenas.deploy.runtimes.openvino import OpenVino

ONNX_RUNTIMES = {runtime.name: runtime for runtime in (OnnxRuntime(), OpenVino())}
RUNTIMES: dict[str, Runtime] = {EagerTorch.name: EagerTorch(), **ONNX_RUNTIMES}
