# The public names. lazy_loader imports each on first use.
from .darts.search import search as search
from .deploy.inference import for_inference as for_inference
from .deploy.onnx_file import export as export
from .errors import DenseNASError as DenseNASError
from .graph.cost import Cost as Cost
from .graph.rules.modules import LayerRule as LayerRule
from .graph.rules.modules import register_rule as register_rule
from .quality.fidelity import Fidelity as Fidelity
from .runs.configuration.contract import check_space as check_space
from .runs.model_files.saving import load as load
from .runs.model_files.saving import save as save
from .shrinking.api import derive as derive
from .shrinking.api import shrink as shrink
from .shrinking.result import Derivation as Derivation
from .space.derived import extract as extract
from .space.genotype import Genotype as Genotype
from .space.junction import Junction as Junction
from .space.relaxing.relax import relax as relax
from .space.relaxing.relax import skipped as skipped
from .tasks.base import BaseTask as BaseTask
from .tasks.base import validate as validate
from .tasks.distillation import Distillation as Distillation
from .tasks.loader_task import Task as Task
from .tasks.plugin import Metric as Metric
from .tasks.plugin import Panel as Panel
from .tasks.plugin import Picture as Picture
from .tasks.plugin import TaskPlugin as TaskPlugin
from .tasks.sr.data_settings import DataSettings as DataSettings
from .tasks.sr.task import SuperResolution as SuperResolution
from .training.loop import Outcome as Outcome
from .training.progress import Progress as Progress
from .training.progress import ProgressBar as ProgressBar
from .training.progress import TensorBoard as TensorBoard
from .training.retraining import retrain as retrain
from .viz.graphs import plot as plot

__version__: str
