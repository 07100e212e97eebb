"""A study on disk, which several processes share.

Each trial has a record of its own, written atomically, and a lock that its process holds. The
study's lock is held only while records are read or written.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from densenas.errors import DenseNASError
from densenas.runs.folder import changes
from densenas.stored import JsonFile, write_json
from densenas.tune.study_spec import StudySpec

USUAL_TRIALS = 20


@dataclass
class Trial:
    number: int
    values: dict[str, Any]
    """Of the keys that the study varies."""
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    params: int | None = None
    """Of the derived network."""
    quality: float | None = None
    """The task's metric on the validation samples: for a pruned trial, when it was pruned."""
    checks: dict[str, float] = field(default_factory=dict)
    """The quality at each point where it could have been pruned."""
    reason: str | None = None
    """Why it was pruned, or failed."""

    @property
    def scores(self) -> tuple[float, int]:
        """The quality and the size, which every complete trial has."""
        assert self.quality is not None and self.params is not None
        return self.quality, self.params


class Study:
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path / "study.json"
        self.lock = FileLock(path / ".lock")

    def read(self) -> dict[str, Any]:
        """Empty for a study that has not begun."""
        # Looked for first: a process that is creating the study writes study.json before all else.
        has_files = self.path.is_file() or any(self.path.glob("[!.]*"))
        if self._file.is_file():
            return JsonFile(self._file, "study").content
        if has_files:
            raise DenseNASError(
                f"{self.path} holds other files than a study. Give --run a new or empty folder."
            )
        return {}

    def join(self, plan: StudySpec, total: int | None) -> None:
        """Creates the study, or checks that `plan` is its own. `total` replaces the study's."""
        record = {
            "max_params": plan.max_params,
            "ranges": plan.written_ranges,
            "settings": plan.run.config.flat(),
            "identity": plan.run.identity,
        }
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lock:
            stored = self.read()
            keys = sorted({*stored.get("ranges", ()), *plan.written_ranges})
            before, after = _deciding(stored or record, keys), _deciding(record, keys)
            if differences := [*changes(before, after, plan.run.config.defaults()).values()]:
                raise DenseNASError(
                    f"{self.path} was started with other settings: {'; '.join(differences[:4])}.\n"
                    "Use another --run, or go back to the study's own settings."
                )
            total = total or stored.get("trials", USUAL_TRIALS)
            if total < (begun := len(self.trials())):
                raise DenseNASError(
                    f"{self.path} has {begun} trials already. Give --trials {begun} or more."
                )
            write_json(self._file, "study", {"trials": total} | record)

    def finished(self, but_for: Collection[int]) -> bool:
        ended = [t for t in self.trials() if t.state != "running" or t.number in but_for]
        return len(ended) >= self.read()["trials"]

    def folder(self, number: int) -> Path:
        """A trial's run folder."""
        return self.path / "trials" / str(number)

    def trials(self) -> list[Trial]:
        with self.lock:
            count = len(list(self.path.glob("trials/[0-9]*.json")))
            records = [JsonFile(self._record(n), "trial").content for n in range(count)]
        return [Trial(**{f.name: record[f.name] for f in fields(Trial)}) for record in records]

    def save(self, trial: Trial) -> None:
        with self.lock:
            write_json(self._record(trial.number), "trial", asdict(trial))

    @contextmanager
    def claim(
        self, propose: Callable[[list[Trial]], Trial], but_for: Collection[int] = ()
    ) -> Iterator[Trial | None]:
        """A trial whose process has gone, or else a new one. None if others have the rest."""
        with ExitStack() as held:
            with self.lock:
                trials = self.trials()
                running = (t for t in trials if t.state == "running" and t.number not in but_for)
                trial = next((t for t in running if self._hold(t.number, held)), None)
                has_trials_left = len(trials) < self.read()["trials"]
                if trial is None and has_trials_left and self._hold(len(trials), held):
                    trial = propose(trials)
                    self.save(trial)
            yield trial

    def _hold(self, number: int, held: ExitStack) -> bool:
        """The system frees a lock when its holder dies, so one that is taken has a live owner."""
        (self.path / "trials").mkdir(exist_ok=True)
        with suppress(Timeout):
            held.enter_context(FileLock(self.path / "trials" / f".{number}.lock", timeout=0))
            return True
        return False

    def _record(self, number: int) -> Path:
        return self.folder(number).with_suffix(".json")


def _deciding(record: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    ranges = {f"the range of {key}": record["ranges"].get(key) for key in keys}
    return {"--max-params": record["max_params"]} | ranges | record["identity"]
