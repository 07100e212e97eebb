"""Finding a task by the name that `--task` gives."""

import inspect
from collections.abc import Callable
from pkgutil import resolve_name

from torch import nn

from densenas.errors import DenseNASError, suggestion
from densenas.runs import user_code
from densenas.settings import SettingError
from densenas.tasks.base import BaseTask
from densenas.tasks.plugin import Counter, TaskPlugin

BUILT_IN = {
    "sr": "densenas.tasks.sr.plugins:Upscaling",
    "distill": "densenas.tasks.sr.plugins:Distilling",
}
DEFAULT_TASK = next(iter(BUILT_IN))


def plugin_class(task: str = DEFAULT_TASK) -> type[TaskPlugin]:
    if task in BUILT_IN:
        return resolve_name(BUILT_IN[task])
    if not user_code.is_code(task):
        hint = suggestion(task, BUILT_IN)
        raise SettingError("task", f"there is no task '{task}'. {hint} Yours is file.py:name.")
    found = user_code.load(task)
    return found if inspect.isclass(found) and issubclass(found, TaskPlugin) else PlainTask


class PlainTask(TaskPlugin):
    """A `densenas.Task` in the user's code, or a function that makes one, perhaps of `model`."""

    task: str

    def has_teacher(self) -> bool:
        found = user_code.load(self.task)
        return callable(found) and "model" in inspect.signature(found).parameters

    def build(self, original: Callable[[], nn.Module], progress: Counter) -> BaseTask:
        task = user_code.load(self.task)
        if callable(task):
            task = task(model=original()) if self.has_teacher() else task()
        if not isinstance(task, BaseTask):
            raise DenseNASError(f"{self.task} gave a {type(task).__name__}, not a densenas.Task.")
        return task
