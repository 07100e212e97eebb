"""Training a run's supernet."""

from densenas.darts.search import Search
from densenas.darts.threshold import DEFAULT_THRESHOLD
from densenas.runs.jobs import run_job
from densenas.runs.results import Trained
from densenas.runs.stages import SUPERNET
from densenas.runs.stages.open_run import OpenRun
from densenas.training import ranks
from densenas.training.tensor_files import write_tensors


def has_supernet(run: OpenRun) -> bool:
    return run.finished(Trained, run.path / "search") is not None


def train_supernet(run: OpenRun) -> Trained:
    folder = run.path / "search"
    if finished := ranks.on_first(lambda: run.finished(Trained, folder)):
        return finished
    setup, config, supernet = run.setup, run.config, run.setup.supernet()
    threshold = config.derive.threshold or DEFAULT_THRESHOLD
    loop = Search(supernet, setup.task, config.search, config.seed, setup.device, threshold)
    outcome = run_job(loop, folder, run.session)
    if outcome.steps < config.search.steps:
        run.session.note(f"The genotype settled, so the search ended at step {outcome.steps}.")

    def save() -> Trained:
        content = {"trained_on": setup.trained_on}
        write_tensors(run.path / SUPERNET, "supernet", content, supernet.state_dict())
        return run.finish(Trained.of(SUPERNET, outcome), folder)

    return ranks.on_first(save)
