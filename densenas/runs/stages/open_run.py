"""A run folder with the setup that works on it, and the marking of finished work."""

from pathlib import Path
from typing import Any, TypeVar

from densenas.runs.results import Derived, Trained
from densenas.runs.run_folder import RunFolder
from densenas.runs.setup import Setup
from densenas.training import ranks

Result = TypeVar("Result", Trained, Derived)


class OpenRun:
    def __init__(self, folder: RunFolder, setup: Setup) -> None:
        self.folder, self.path, self.setup = folder, folder.path, setup
        self.config, self.session = setup.config, setup.session

    def but(self, **changes: Any) -> "OpenRun":
        """The same folder, with other settings."""
        return OpenRun(self.folder, self.setup.but(**changes))

    def point_to(self, result: Trained | Derived) -> None:
        if ranks.rank() == 0 and result.model is not None:
            self.folder.point_to(self.path / result.model)

    def finished(self, kind: type[Result], folder: Path) -> Result | None:
        """Work whose model has been deleted is done again, from its checkpoint if it has one."""
        result = kind.find(folder)
        is_lost = result and result.model and not (self.path / result.model).exists()
        return None if is_lost else result

    def finish(self, result: Result, folder: Path, current: bool = False) -> Result:
        """With `current`, its model becomes the run's."""
        if current:
            self.point_to(result)
        result.save(folder)
        return result
