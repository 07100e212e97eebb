"""Find which connections of a densely connected network are worth their cost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from densenas.darts.search import search as search
    from densenas.deploy.inference import for_inference as for_inference
    from densenas.deploy.onnx_file import export as export
    from densenas.errors import DenseNASError as DenseNASError
    from densenas.runs.contract import check_space as check_space
    from densenas.runs.model_file import load as load
    from densenas.shrinking.derivation import Derivation as Derivation
    from densenas.shrinking.derivation import derive as derive
    from densenas.space.derived import extract as extract
    from densenas.space.genotype import Genotype as Genotype
    from densenas.space.junction import Junction as Junction
    from densenas.space.relaxing.relax import relax as relax
    from densenas.space.relaxing.relax import skipped as skipped
    from densenas.tasks.base import validate as validate
    from densenas.tasks.distillation import Distillation as Distillation
    from densenas.tasks.loader_task import Task as Task
    from densenas.tasks.sr.task import SuperResolution as SuperResolution
    from densenas.training.progress import Progress as Progress
    from densenas.training.progress import TensorBoard as TensorBoard
    from densenas.training.retraining import retrain as retrain
    from densenas.viz.graphs import plot as plot

__version__ = "0.2.0"

# Names are imported on first use, so that `densenas --help` does not wait for torch.
_EXPORTS = {
    "DenseNASError": "errors",
    "Derivation": "shrinking.derivation",
    "Distillation": "tasks.distillation",
    "Genotype": "space.genotype",
    "Junction": "space.junction",
    "Progress": "training.progress",
    "SuperResolution": "tasks.sr.task",
    "Task": "tasks.loader_task",
    "TensorBoard": "training.progress",
    "check_space": "runs.contract",
    "derive": "shrinking.derivation",
    "export": "deploy.onnx_file",
    "extract": "space.derived",
    "for_inference": "deploy.inference",
    "load": "runs.model_file",
    "plot": "viz.graphs",
    "relax": "space.relaxing.relax",
    "retrain": "training.retraining",
    "search": "darts.search",
    "skipped": "space.relaxing.relax",
    "validate": "tasks.base",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'densenas' has no attribute '{name}'")
    return getattr(import_module(f"densenas.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return [*_EXPORTS, "__version__"]
