"""`run`, `search`, `derive` and `retrain`: check all, open the run, go through the stages."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from densenas.darts.threshold import DEFAULT_THRESHOLD
from densenas.errors import DenseNASError
from densenas.report.report import report_after_run
from densenas.runs.config import Request
from densenas.runs.fine_tuning import fine_tunes, fine_tuning_setup
from densenas.runs.front import Front, front
from densenas.runs.opening import opened, refuse_changes, run_meant, setup_for
from densenas.runs.results import Derived, Trained, size_of
from densenas.runs.run_folder import RunFolder
from densenas.runs.scoring import Row, baseline_metrics, open_test_sets, open_upscalers, score
from densenas.runs.session import Session
from densenas.runs.setup import Setup
from densenas.runs.stages.derivation import Derivations
from densenas.runs.stages.open_run import OpenRun
from densenas.runs.stages.retraining import train_derived
from densenas.runs.stages.search import train_supernet
from densenas.runs.yaml_files import Given
from densenas.shrinking.rule import Rule
from densenas.space.genotype import Genotype
from densenas.training import ranks

_RETRAINING_KEYS = ("retrain", "data", "loss", "scale", "seed")
"""What one training of a derivation may have of its own."""


@dataclass
class Summary:
    run: Path
    derived: Derived
    search: Trained | None = None
    paper_rule: Derived | None = None
    """The threshold rule, beside a budget that the user did not ask for."""
    retrained: Trained | None = None
    bicubic: dict[str, float] | None = None
    """On the validation images."""
    tests: list[Row] = field(default_factory=list)
    report: Path | None = None


def search(path: Path | None, request: Request, session: Session) -> Summary:
    setup = _checked(setup_for(path, request, session))
    with opened(path, setup) as folder:
        return _search(OpenRun(folder, setup))


def run(path: Path | None, request: Request, session: Session, tests: Sequence[Path]) -> Summary:
    setup = _checked(setup_for(path, request, session))
    sets = open_test_sets(tests, setup)
    with opened(path, setup) as folder:
        open_run = OpenRun(folder, setup)
        summary = _search(open_run)
        summary.retrained = train_derived(open_run, summary.derived, current=True)
        summary.bicubic = baseline_metrics(setup)
        if sets and ranks.rank() == 0:
            names = ["bicubic", str(folder.path / summary.retrained.model)]
            upscalers = open_upscalers(names, None, setup.config.space["name"], setup.device)
            summary.tests = [score(upscaler, images) for images in sets for upscaler in upscalers]
        if ranks.rank() == 0:
            model = summary.retrained.model
            summary.report = report_after_run(folder.path, setup, model, sets, summary.tests)
        return summary


def derive(path: Path | None, request: Request, session: Session) -> Summary:
    path, setup = _for_deriving(path, request, session)
    rule = setup.rule
    with opened(path, setup, changeable=("derive",)) as folder:
        run = _with_supernet(OpenRun(folder, setup))
        derivations = Derivations(run)
        derived = derivations.derive(rule)
        derivations.draw(derived)
        run.point_to(derived)
        return Summary(folder.path, derived, search=train_supernet(run))


def derive_front(path: Path | None, request: Request, session: Session) -> Front:
    limits = {"derive.budget", "derive.threshold"}
    for key in limits & request.given.keys():
        raise DenseNASError(f"--front tries budgets of its own. Drop {request.given[key].origin}.")
    without_limits = Request([*request.layers, dict.fromkeys(limits, Given(None, "--front"))])
    path, setup = _for_deriving(path, without_limits, session)
    rule = setup.way_of_deriving
    with opened(path, setup, changeable=("derive",)) as folder:
        return front(_with_supernet(OpenRun(folder, setup)), rule)


def retrain(path: Path | None, request: Request, session: Session, genotype: str | None) -> Summary:
    path, setup = _for_retraining(path, request, session, genotype)
    patch = request.given.get("data.patch")
    if patch and patch.is_flag and setup.config.data.retrain_patch is not None:
        raise DenseNASError("This run retrains on data.retrain_patch. Set that, not data.patch.")
    start = setup.start
    changeable = (*_RETRAINING_KEYS, "search", "derive") if start else _RETRAINING_KEYS
    if path is not None:
        refuse_changes(RunFolder(path), setup, changeable)
    setup.check()
    wanted = start.model.genotype if start else _wanted_genotype(genotype, path, setup)
    with opened(path, setup, changeable) as folder:
        run = OpenRun(folder, setup)
        if start:
            derived = ranks.on_first(lambda: start.keep_in(folder.path))
        else:
            current = ranks.on_first(lambda: _derivation_with(wanted, folder))
            derived = current or _adopt(wanted, run)
        if derived.model is None and not setup.config.retrain.from_scratch:
            session.note("There are no searched weights to inherit, so this trains from scratch.")
            run = run.but(retrain=setup.config.retrain.but(from_scratch=True))
        Derivations(run).draw(derived)
        retrained = train_derived(run, derived)
        run.point_to(retrained)
        _note_no_gain(retrained, setup)
        # This training may be at another scale than the derivation, or on other data.
        before = None if run.config.retrain.from_scratch else retrained.metrics_at_start
        derived = replace(derived, **asdict(size_of(wanted, setup.wiring)), metrics=before)
        return Summary(folder.path, derived, retrained=retrained, bicubic=baseline_metrics(setup))


def _checked(setup: Setup) -> Setup:
    _ = setup.rule
    setup.check()
    return setup


def _search(run: OpenRun) -> Summary:
    searched, rule, asked = train_supernet(run), run.setup.rule, run.config.derive
    derivations = Derivations(run)
    summary = Summary(run.path, derivations.derive(rule, current=True), search=searched)
    derivations.draw(summary.derived)
    if rule.budget is not None and asked.budget is None:
        papers = Rule(threshold=DEFAULT_THRESHOLD, repair=rule.repair)
        summary.paper_rule = derivations.derive(papers)
    return summary


def _for_deriving(
    path: Path | None, request: Request, session: Session
) -> tuple[Path | None, Setup]:
    trained = request.value("weights") is not None
    path = run_meant(path, request, session, may_start=trained)
    setup = _without_a_search(path, request, session)
    if trained:
        setup.check()
    return path, setup


def _for_retraining(
    path: Path | None, request: Request, session: Session, genotype: str | None
) -> tuple[Path | None, Setup]:
    if request.value("model") is None:
        path = run_meant(path, request, session, may_start=genotype is not None)
        if not fine_tunes(path):
            return path, _without_a_search(path, request, session)
    if genotype is not None:
        raise DenseNASError(
            "A model's weights fit only its own genotype. Drop --genotype, or train that in a new "
            "run, with --space and no --model."
        )
    return path, fine_tuning_setup(path, request, session)


def _without_a_search(path: Path | None, request: Request, session: Session) -> Setup:
    """In a new run of a trained model, a search of no steps leaves that as the supernet."""
    if request.value("weights") is not None and not (path and RunFolder(path).exists):
        request = Request([*request.layers, {"search.steps": Given(0, "--weights")}])
    return setup_for(path, request, session)


def _with_supernet(run: OpenRun) -> OpenRun:
    if run.config.search.steps == 0:
        train_supernet(run)
    return run


def _wanted_genotype(name: str | None, path: Path | None, setup: Setup) -> Genotype:
    if name == "dense":
        return setup.wiring.dense()
    if name is None:
        assert path is not None
        # The file, not the model's copy of it: the user may have edited it.
        name = str(RunFolder(path).current_model().with_name("genotype.json"))
    return setup.wiring.load_genotype(Path(name))


def _derivation_with(genotype: Genotype, folder: RunFolder) -> Derived | None:
    """The current derivation if it has this genotype."""
    current = Derived.find(folder.current_model().parent) if folder.has_model else None
    inheritable = current and current.model and (folder.path / current.model).exists()
    return current if current and inheritable and current.junctions == genotype.junctions else None


def _adopt(genotype: Genotype, run: OpenRun) -> Derived:
    """The supernet is that of the run's own scale, whatever this training's is."""
    _with_supernet(run)
    scale = run.folder.read()["settings"]["scale"]
    return Derivations(run if scale == run.config.scale else run.but(scale=scale)).adopt(genotype)


def _note_no_gain(retrained: Trained, setup: Setup) -> None:
    task = setup.task
    if retrained.steps and task.merit(retrained.metrics) <= task.merit(retrained.metrics_at_start):
        setup.session.note(
            f"Training never beat its start's validation {task.metric}, so the model is no "
            "better. Try more --steps, other data or a lower retrain.lr."
        )
