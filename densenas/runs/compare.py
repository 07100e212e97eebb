"""The searched genotype beside controls, with the same recipe, data, steps and seeds."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from densenas.runs.config import Request
from densenas.runs.narrowing import WIDTH_OPTIONS, fitted_options
from densenas.runs.opening import opened, run_meant, setup_for
from densenas.runs.results import Derived, Trained
from densenas.runs.scoring import open_test_sets, open_upscalers
from densenas.runs.session import Session
from densenas.runs.stages.derivation import Derivations
from densenas.runs.stages.open_run import OpenRun
from densenas.runs.stages.retraining import train_derived
from densenas.runs.stages.search import train_supernet
from densenas.runs.verdict import Comparison, Entry, contenders, in_words
from densenas.shrinking.budget import Budget
from densenas.shrinking.controls import ranked_by_alpha, rule_of_thumb, shuffled
from densenas.shrinking.rule import Rule
from densenas.space.genotype import Genotype
from densenas.space.wiring import Wiring
from densenas.stored import JsonFile, write_json
from densenas.tasks.sr.evaluation import ScoringSet
from densenas.tasks.sr.pairs import text_digest

_NO_WIDTH = f"the space has no option ({', '.join(WIDTH_OPTIONS)}) that brings it to this cost"
_REFITTED: dict[str, Callable[[Wiring], Genotype]] = {
    "narrow": Wiring.dense,
    "thumb": rule_of_thumb,
}


def compare(
    path: Path | None,
    request: Request,
    session: Session,
    seeds: int,
    tests: Sequence[Path] = (),
    inherited: bool = False,
) -> Comparison:
    """Each seed has a search of its own, in a run of its own under `seeds/`."""
    path = run_meant(path, request, session, may_start=True)
    setup = setup_for(path, request, session)
    rule, sets = setup.rule, open_test_sets(tests, setup)
    setup.check()
    numbers = list(range(setup.config.seed, setup.config.seed + seeds))
    entries: dict[str, list[Entry]] = {}
    with opened(path, setup, changeable=("derive",)) as folder:
        for seed in numbers:
            own = folder.path if seed == numbers[0] else folder.path / "seeds" / str(seed)
            seeded = setup.but(seed=seed)
            with (
                nullcontext(folder)
                if own == folder.path
                else opened(own, seeded, ("derive",)) as own_folder
            ):
                run = OpenRun(own_folder, seeded)
                for name, derived, result in _networks(run, rule, inherited):
                    entries.setdefault(name, []).append(_entry(run, derived, result, sets))
        table = contenders(entries, higher_is_better=setup.task.higher_is_better)
        comparison = Comparison(
            run=str(folder.path),
            rule=str(rule),
            metric=setup.task.metric,
            scored_on=[str(images.folder) for images in sets] or ["validation"],
            seeds=numbers,
            contenders=table,
            skipped=dict.fromkeys(
                sorted(_REFITTED.keys() - {row.name for row in table}), _NO_WIDTH
            ),
            verdict=in_words(table),
        )
        # Named for its content, so that one with more seeds or sets replaces no other.
        name = f"{rule.name}-{text_digest([repr(table)])[:8]}.json"
        write_json(folder.path / "compare" / name, "comparison", asdict(comparison))
        return comparison


def _networks(
    run: OpenRun, rule: Rule, inherited: bool
) -> Iterator[tuple[str, Derived, Trained | Derived]]:
    config, seed = run.config, run.config.seed
    recipe = config.retrain.but(from_scratch=True)

    def trained(name: str, derived: Derived, **changes: Any) -> tuple[str, Derived, Trained]:
        run.session.note(f"Seed {seed}: {name}")
        return name, derived, train_derived(run.but(**{"retrain": recipe} | changes), derived)

    run.session.note(f"Seed {seed}: search")
    searched_steps = train_supernet(run).steps
    derivations = Derivations(run)
    searched = derivations.derive(rule, current=not run.folder.has_model)
    wiring = derivations.deriver.wiring
    genotype = wiring.genotype(searched.junctions)
    dense = derivations.adopt(wiring.dense(), "control-dense")
    yield trained("searched", searched)
    yield trained("dense", dense)
    for name, control in [
        ("shuffled", shuffled(wiring, genotype, seed)),
        ("alpha", ranked_by_alpha(wiring, genotype)),
    ]:
        yield trained(name, derivations.adopt(control, f"{searched.name}-{name}"))
    limit: float = wiring.cost(genotype)[rule.measure]
    if rule.budget is not None and rule.cost != "latency":  # they may use what the search left over
        limit = Budget.parse(rule.budget).limit(derivations.deriver.dense_cost[rule.measure])
    for name, genotype_of in _REFITTED.items():
        if options := fitted_options(run.setup.blueprint, genotype_of, rule.measure, limit):
            space = config.space | options
            other = run.but(space=space, weights=None)
            refitted = genotype_of(other.setup.wiring)
            derived = Derivations(other).adopt(refitted, f"{searched.name}-{name}")
            yield trained(name, derived, space=space, weights=None)
    if inherited:
        yield "repaired", searched, searched
        yield trained("inherited", searched, retrain=recipe.but(from_scratch=False))
        yield trained(
            "dense-longer", dense, retrain=recipe.but(steps=searched_steps + recipe.steps)
        )


def _entry(
    run: OpenRun, derived: Derived, result: Trained | Derived, sets: Sequence[ScoringSet]
) -> Entry:
    assert result.metrics is not None and result.model is not None
    scores = {str(images.folder): _psnr(run, run.path / result.model, images) for images in sets}
    validation = result.metrics[run.setup.task.metric]
    score = statistics.fmean(scores.values()) if scores else validation
    return Entry(derived.params, derived.multi_adds, score, {"validation": validation} | scores)


def _psnr(run: OpenRun, model: Path, images: ScoringSet) -> float:
    """Kept beside the model, so that a resumed comparison does not score it again."""
    kept = model.with_name(f"{model.stem}-on-{images.fingerprint}.json")
    if not kept.exists():
        space, device = run.config.space["name"], run.setup.device
        (upscaler,) = open_upscalers([str(model)], None, space, device)
        write_json(kept, "score", asdict(images.score(upscaler.network, upscaler.trained_on)))
    scores = JsonFile(kept, "score").content
    for note in scores["notes"]:
        run.session.note(note)
    return scores["psnr"]
