"""`run`, `search`, `derive` and `retrain`: check all, open the run, go through the stages."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from densenas.darts.threshold import DEFAULT_THRESHOLD
from densenas.errors import DenseNASError
from densenas.runs import folder, user_code
from densenas.runs.configuration.config import CODE_FLAGS, Config, absolute
from densenas.runs.configuration.overrides import Given, Overrides, group, value_of
from densenas.runs.configuration.tasks import plugin_class
from densenas.runs.from_model import as_derivation, from_model, keep_start
from densenas.runs.model_files.model_file import ModelFile, model_name, model_path, read_model
from densenas.runs.results import DerivationResult, Front, NetworkSize, TrainingResult
from densenas.runs.run import Run
from densenas.runs.session import Session
from densenas.runs.stages import derivation, training
from densenas.shrinking.config import Rule, is_by_rule
from densenas.space.genotype import Genotype
from densenas.tasks.plugin import HeldOut
from densenas.text import worded


@dataclass
class Summary:
    run: Path
    derived: DerivationResult
    search: TrainingResult | None = None
    paper_rule: DerivationResult | None = None
    """The threshold rule, beside a budget that the user did not ask for."""
    retrained: TrainingResult | None = None
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    tests: list[dict[str, Any]] = field(default_factory=list)
    """For each test set, the scores of the baselines, and then the model's."""
    report: Path | None = None

    @property
    def model(self) -> str:
        return str((self.retrained or self.derived).model)

    def document(self) -> dict[str, Any]:
        """Each baseline is a key. The default task's are in every summary, if only as None."""
        fields = {key: value for key, value in vars(self).items() if key != "baselines"}
        return fields | dict.fromkeys(plugin_class()().baselines()) | self.baselines


def checked_run(path: Path | None, given: Overrides, session: Session) -> Run:
    run = Run(Config.resolve(given, folder.stored(path)), session)
    run.check_for_search()
    return run


def run_of_all_stages(path: Path | None, given: Overrides, session: Session) -> Run:
    """A model is trained already, so it goes to its budget with no search."""
    if not (value_of(given, "model") or folder.stored(path).get("model")):
        return checked_run(path, given, session)
    given = {key: value for key, value in given.items() if key != "search.steps"}
    run = _without_a_search(path, given, session, is_trained=True)
    rule = run.checked_rule()
    if rule.budget is None:
        raise DenseNASError(
            f"Give a --budget for {run.config.model}, such as 50%. To train it on at its present "
            "size, use 'densenas retrain'."
        )
    if run.start and run.blueprint.task_options != run.start.model.blueprint.task_options:
        raise DenseNASError(
            f"{run.config.model} is made for {worded(run.start.model.blueprint.task_options)}. "
            "Change that first with 'densenas retrain', or take another model."
        )
    run.check_for_search()
    return run


def search(run: Run) -> Summary:
    searched, rule = training.search(run), run.rule
    run.refuse_changed_code(run.finished(DerivationResult, rule.name), run.task)
    summary = Summary(run.path, derivation.derive(run, rule, current=True), searched)
    derivation.draw(run, summary.derived)
    if rule.budget is not None and run.config.derive.budget is None:
        papers = Rule(threshold=DEFAULT_THRESHOLD, repair=rule.repair)
        summary.paper_rule = derivation.derive(run, papers)
    return summary


def all_stages(run: Run, tests: Sequence[HeldOut]) -> Summary:
    keep_start(run)
    summary = search(run)
    summary.retrained = training.retrain(run, summary.derived, current=True)
    current = folder.current_model(run.path)
    is_other_rule = current.parent.name != summary.derived.name and is_by_rule(current.parent.name)
    if is_other_rule or current.stem == "inherited":  # although this training was finished before
        run.point_to(summary.model)
    summary.baselines, file = run.baselines(), run.path / summary.retrained.model
    for test in tests:
        rows = {name: vars(test.score(net)) for name, net in run.plugin.baselines().items()}
        rows[str(file)] = score(run, file, test)
        where = {"data": str(test.folder), **run.plugin.space_options()}
        summary.tests += [{"model": name, **where, **row} for name, row in rows.items()]
    return summary


def score(run: Run, file: Path, test: HeldOut) -> dict[str, Any]:
    model = ModelFile.open(file, run.config.space["name"])
    return vars(test.score(model.network.to(run.device), model.trained_on))


def derive(path: Path | None, given: Overrides, session: Session, front: bool) -> Summary | Front:
    for key in ("derive.budget", "derive.threshold") if front else ():
        if value_of(given, key) is not None:
            raise DenseNASError(f"--front tries budgets of its own. Drop {given[key].origin}.")
        given = given | {key: Given(None, "--front")}
    is_trained = any(value_of(given, key) is not None for key in ("weights", "model"))
    if value_of(given, "model") is None:
        path = run_meant(path, given, session, may_start=is_trained)
    run = _without_a_search(path, given, session, is_trained)
    rule = run.checked_rule()
    if is_trained:
        run.check() if front else run.check_for_search()
    rule = rule if front else run.rule
    with run.opened(path, changeable=("derive",)):
        keep_start(run)
        if front:
            return derivation.front(run, rule)
        was_derived = run.finished(DerivationResult, rule.name)
        if was_derived and was_derived.metrics:
            run.refuse_changed_code(was_derived, run.task)
        derived = derivation.derive(run, rule)
        derivation.draw(run, derived)
        summary = Summary(run.path, derived, run.finished(TrainingResult, "search"))
        summary.retrained = _latest_training(run, derived)
        is_bare = not any(group(key) == "derive" for key in given)
        current = folder.current_model(run.path) if folder.has_model(run.path) else None
        if is_bare and was_derived and current and current.stem != "inherited" and current.exists():
            run.point_to(current.relative_to(run.path).as_posix())  # It only repeated a result.
        else:
            run.point_to(summary.model)
        return summary


def _latest_training(run: Run, derived: DerivationResult) -> TrainingResult | None:
    """The run's current one, if that is of this derivation."""
    current = folder.current_model(run.path) if folder.has_model(run.path) else None
    files = (run.path / derived.name).glob("*.safetensors")
    for file in sorted(
        files, key=lambda file: (file == current, file.stat().st_mtime), reverse=True
    ):
        if result := run.finished(TrainingResult, f"{derived.name}/{file.stem}"):
            return result
    return None


def retrain(path: Path | None, given: Overrides, session: Session, genotype: str | None) -> Summary:
    if value_of(given, "model") is None:
        path = run_meant(path, given, session, may_start=genotype is not None)
    stored = folder.stored(path)
    is_shrunk = stored.get("search.steps") == 0 and not (
        path and (path / "start/result.json").exists()
    )
    fine_tunes = bool(value_of(given, "model") or stored.get("model")) and not is_shrunk
    run = _without_a_search(
        path, given, session, bool(value_of(given, "weights")) and not fine_tunes
    )
    start = run.start.model if run.start and fine_tunes else None
    if start:
        _check_fine_tuning(run, start, given, genotype)
    for key, other in run.plugin.retraining_keys.items():
        if key in given and given[key].is_flag and run.config.flat()[other] is not None:
            raise DenseNASError(f"This run retrains on {other}. Set that, not {key}.")
    task_keys = type(run.config).model_fields.keys() - Config.model_fields.keys()
    changeable = ("retrain", "seed", "data", *task_keys, *(("search", "derive") if start else ()))
    run.refuse_changes(path, changeable)
    run.check()
    wanted = (
        start.genotype
        if start
        else _genotype(genotype or folder.current_genotype(path or Path()), run)
    )
    with run.opened(path, changeable):
        keep_start(run)
        derived = as_derivation(run, start) if start else _derivation_with(wanted, run)
        if derived.model is None and not run.config.retrain.from_scratch:
            session.note("There are no searched weights to inherit, so this trains from scratch.")
            run = run.but(retrain=run.config.retrain.but(from_scratch=True))
        derivation.draw(run, derived)
        result = training.retrain(run, derived)
        run.point_to(result.model)
        merit, keeps_best = run.task.merit, run.config.retrain.keep == "best"
        if keeps_best and result.steps and merit(result.metrics) <= merit(result.metrics_at_start):
            session.note(
                f"Training never beat its start's validation {run.task.metric}{session.against}, "
                "so the model is no better. Try more --steps, other data or a lower retrain.lr."
            )
        # This training may have other task settings, and so sizes and scores, than the derivation.
        before = None if run.config.retrain.from_scratch else result.metrics_at_start
        first = derived.model and read_model(run.path / derived.model)[0].blueprint
        if not first or first.task_options != run.blueprint.task_options:
            derived = replace(derived, **asdict(run.blueprint.size(wanted)))
        derived = replace(derived, metrics=before, dense_metrics=None, notes=[])
        return Summary(run.path, derived, retrained=result, baselines=run.baselines())


def size(
    model: str | None, path: Path | None, given: Overrides, genotype: Path | None, session: Session
) -> NetworkSize:
    """Of a model, or of a space if the settings describe one."""
    settings = [g.origin for key, g in given.items() if key not in CODE_FLAGS]
    settings += ["--genotype"] if genotype else []
    if not (model or path) and (settings or (given and _names_another_network(given))):
        run = Run(Config.resolve(given), session)
        shaping = ("space", "task", "preset", *run.plugin.space_options())
        for key in (key for key in given if given[key].is_flag and group(key) not in shaping):
            raise DenseNASError(f"{key} has no bearing on a network's size. Drop it.")
        return run.blueprint.size(_genotype(genotype, run))
    if settings:
        raise DenseNASError(f"A model has its settings in it. Give a model or {settings[0]}.")
    file = model_path(model_name(model, path, session))
    found = ModelFile.open(file, value_of(given, "space.name"))
    return found.blueprint.size(found.genotype)


def run_meant(
    path: Path | None, given: Overrides, session: Session, *, may_start: bool
) -> Path | None:
    """`--run`, or else the newest run. With `may_start` it is None where a new one is meant."""
    if may_start and (path or _names_another_network(given)):
        return path
    return folder.named_or_newest(path, session)


def _names_another_network(given: Overrides) -> bool:
    """Than the newest run's. Repeating that run's own code does not."""
    space, weights = value_of(given, "space.name"), value_of(given, "weights")
    if (space and not user_code.is_code(str(space))) or not (newest := folder.newest_run()):
        return True
    stored = folder.stored(newest)
    if space is not None and user_code.label(space) != stored["space.name"]:
        return True
    return weights is not None and str(absolute(Path(str(weights)))) != stored["weights"]


def _without_a_search(
    path: Path | None, given: Overrides, session: Session, is_trained: bool
) -> Run:
    """A new run of a trained network records that it has no search."""
    stored = folder.stored(path)
    if is_trained and not stored:
        given = given | {"search.steps": Given(0, "a trained network")}
    if value_of(given, "model") or stored.get("model"):
        return from_model(path, given, session)
    return Run(Config.resolve(given, stored), session)


def _check_fine_tuning(run: Run, model: ModelFile, given: Overrides, genotype: str | None) -> None:
    if genotype is not None:
        raise DenseNASError(
            "A model's weights fit only its own genotype. Drop --genotype, or train that in a new "
            "run, with --space and no --model."
        )
    for key in given:  # A file may describe the search that found the model, too.
        if given[key].is_flag and group(key) in ("search", "derive"):
            raise DenseNASError(f"{key} has no bearing on training a finished model. Drop it.")
    if run.config.weights is not None and not run.plugin.has_teacher():
        raise DenseNASError(
            "The model brings its own weights. Drop --weights, or add --task distill to learn "
            "from them."
        )
    is_embedded = not any(run.config.flat()[key] for key in run.plugin.locations[:1])
    if is_embedded and run.task.trained_on and not {*model.trained_on} <= {*run.task.trained_on}:
        run.session.note("With no --data this trains on the task's embedded data, not the model's.")


def _genotype(name: str | Path | None, run: Run) -> Genotype:
    """From a file, whose line is named if it does not fit. None is the network as it is given."""
    if name in (None, "dense") and not run.is_plain:
        return run.wiring.dense()
    if name is None or name == "dense":
        return run.start.model.genotype if run.start else Genotype({})
    genotype = Genotype.load(name)
    return run.wiring.load_genotype(Path(name)) if genotype.junctions else genotype


def _derivation_with(genotype: Genotype, run: Run) -> DerivationResult:
    """The current derivation if it has this genotype and weights, or else one made for it."""
    if folder.has_model(run.path):
        current = run.finished(DerivationResult, folder.current_model(run.path).parent.name)
        if current and current.model and current.genotype == genotype:
            return current
    # The supernet has the shape that the run's own task settings gave it.
    stored = folder.stored(run.path)
    shape = {key: stored[key] for key in run.plugin.space_options()}
    return derivation.adopt(
        run if shape == run.plugin.space_options() else run.but(**shape), genotype
    )
