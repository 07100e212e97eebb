"""The searched genotype beside controls, with the same recipe, data, steps and seeds."""

import statistics
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from densenas.digests import text_digest
from densenas.errors import DenseNASError
from densenas.graph.cost import count
from densenas.runs import commands, folder
from densenas.runs.configuration.overrides import Overrides
from densenas.runs.results import DerivationResult, TrainingResult
from densenas.runs.run import Run
from densenas.runs.session import Session
from densenas.runs.stages import derivation, training
from densenas.runs.stages.verdict import Comparison, Entry, contenders, in_words
from densenas.shrinking.budget import Budget
from densenas.shrinking.controls import ranked_by_alpha, rule_of_thumb, shuffled
from densenas.space.derived import extract
from densenas.space.genotype import Genotype
from densenas.space.wiring import Wiring
from densenas.stored import JsonFile, write_json
from densenas.tasks.plugin import HeldOut

WIDTH_OPTIONS = ("channels", "growth", "width")
_NO_WIDTH = f"the space has no option ({', '.join(WIDTH_OPTIONS)}) that brings it to this cost"
_RESIZED: dict[str, Callable[[Wiring], Genotype]] = {"narrow": Wiring.dense, "thumb": rule_of_thumb}
Network = tuple[str, DerivationResult, TrainingResult | DerivationResult]


def compare(
    path: Path | None,
    given: Overrides,
    session: Session,
    seeds: int,
    test_folders: Sequence[Path],
    inherited: bool,
) -> Comparison:
    """Each further seed has a search of its own, in a run of its own under `seeds/`."""
    path = commands.run_meant(path, given, session, may_start=True)
    run = commands.checked_run(path, given, session)
    if run.is_plain:
        raise DenseNASError("compare judges a search, and this run has none. Use another --run.")
    tests = [run.plugin.test_set(test, session.count) for test in test_folders]
    numbers = list(range(run.config.seed, run.config.seed + seeds))
    entries: dict[str, list[Entry]] = {}
    with run.opened(path, changeable=("derive",)):
        for seed in numbers:
            seeded_run, place = run.but(seed=seed), run.path / "seeds" / str(seed)
            with nullcontext() if seed == numbers[0] else seeded_run.opened(place, ("derive",)):
                for name, derived, result in _networks(seeded_run, inherited):
                    entries.setdefault(name, []).append(_entry(seeded_run, derived, result, tests))
        table = contenders(
            entries,
            higher_is_better=run.task.higher_is_better,
            is_pretrained=bool(run.config.weights),
        )
        comparison = Comparison(
            run=str(run.path),
            rule=str(run.rule),
            metric=run.task.metric,
            scored_on=[str(test.folder) for test in tests] or ["validation"],
            seeds=numbers,
            contenders=table,
            skipped=dict.fromkeys(sorted(_RESIZED.keys() - {row.name for row in table}), _NO_WIDTH),
            verdict=in_words(table),
        )
        # Named for its content, so that one with more seeds or sets replaces no other.
        name = f"{run.rule.name}-{text_digest([repr(table)])[:8]}.json"
        write_json(run.path / "compare" / name, "comparison", asdict(comparison))
        return comparison


def _networks(run: Run, inherited: bool) -> Iterator[Network]:
    rule, wiring, seed = run.rule, run.wiring, run.config.seed
    recipe = run.config.retrain.but(from_scratch=True)

    def trained(name: str, derived: DerivationResult, **changes: Any) -> Network:
        run.session.note(f"Seed {seed}: {name}")
        return name, derived, training.retrain(run.but(**{"retrain": recipe} | changes), derived)

    run.session.note(f"Seed {seed}: search")
    search = training.search(run)
    longer = recipe.but(steps=recipe.steps + (search.steps if search else 0))
    searched = derivation.derive(run, rule, current=not folder.has_model(run.path))
    genotype, supernet = searched.genotype, run.source()[0]
    dense = derivation.adopt(run, wiring.dense(), "control-dense")
    yield trained("searched", searched)
    yield trained("dense", dense)
    for name, control in [
        ("shuffled", shuffled(supernet, genotype, seed)),
        ("alpha", ranked_by_alpha(supernet, genotype)),
    ]:
        yield trained(name, derivation.adopt(run, control, f"{searched.name}-{name}"))
    limit: float = getattr(searched, rule.measure)
    if rule.budget is not None and rule.cost != "latency":  # they may use what the search left over
        limit = Budget.parse(rule.budget).limit(getattr(dense, rule.measure))
    for name, genotype_of in _RESIZED.items():
        if space := _widest_space(run, genotype_of, limit):
            other = run.but(space=space, weights=None)
            derived = derivation.adopt(other, genotype_of(other.wiring), f"{searched.name}-{name}")
            yield trained(name, derived, space=space, weights=None)
            if name == "thumb":  # It needs no search, so it can spend those steps on training.
                yield trained("thumb-longer", derived, space=space, weights=None, retrain=longer)
    if inherited or not run.config.retrain.from_scratch:  # as `run` trains it
        yield trained("inherited", searched, retrain=recipe.but(from_scratch=False))
    if inherited:
        yield "repaired", searched, searched
        yield trained("dense-longer", dense, retrain=longer)


def _widest_space(
    run: Run, genotype_of: Callable[[Wiring], Genotype], limit: float
) -> dict[str, Any] | None:
    """The space with the widest options, kept in proportion, that cost at most `limit`."""
    widths = {k: v for k, v in run.config.options.items() if k in WIDTH_OPTIONS and type(v) is int}
    widest = max(widths.values(), default=0)

    def space(width: int) -> dict[str, Any]:
        return run.config.space | {k: max(1, round(v * width / widest)) for k, v in widths.items()}

    def too_costly(width: int) -> bool:
        try:
            wiring = (other := run.but(space=space(width), weights=None)).wiring
        except DenseNASError:  # a width that the space refuses
            return width > widest
        network = extract(wiring.module, genotype_of(wiring), fill=False)
        return count(network, other.blueprint.cost_example())[run.rule.measure] > limit

    width = bisect_left(range(1, 4 * widest + 1), True, key=too_costly)
    return space(width) if width else None


def _entry(run: Run, derived: DerivationResult, result: Any, tests: Sequence[HeldOut]) -> Entry:
    model, metric, scores = run.path / result.model, run.task.metric, {}
    for test in tests:
        # Kept beside the model, so that a resumed comparison does not score it again.
        kept = model.with_name(f"{model.stem}-on-{test.fingerprint}.json")
        if not kept.exists():
            write_json(kept, "score", commands.score(run, model, test))
        content = JsonFile(kept, "score").content
        run.session.note(*content["notes"])
        scores[str(test.folder)] = content[metric]
    validation = result.metrics[metric]
    score = statistics.fmean(scores.values()) if scores else validation
    return Entry(derived.params, derived.multi_adds, score, {"validation": validation} | scores)
