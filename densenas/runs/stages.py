"""Search, derive and retrain over a run folder. Each goes on from, or repeats, what is there."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from torch import nn

from densenas.deploy.latency import Timing
from densenas.errors import DenseNASError
from densenas.runs.blueprint import load_state
from densenas.runs.jobs import job_folder, run_job
from densenas.runs.model_file import Model
from densenas.runs.results import Derived, Trained, size_of
from densenas.runs.run_folder import RunFolder
from densenas.runs.setup import Setup
from densenas.searching.darts import Search
from densenas.searching.derivation import Deriver
from densenas.searching.rule import Rule
from densenas.searching.threshold import DEFAULT_THRESHOLD
from densenas.space.derived import untrained
from densenas.space.genotype import Genotype
from densenas.sr.listing import listed
from densenas.training import ranks
from densenas.training.progress import Callback
from densenas.training.retraining import Retraining
from densenas.training.task import validate
from densenas.training.tensor_files import read_tensors, write_tensors
from densenas.viz.graphs import plot

Result = TypeVar("Result", Trained, Derived)

SUPERNET = "search/supernet.safetensors"
SCRATCH_SEED = 1_000_003
"""Added to the seed from scratch: a genotype gets no help from the start that it was found from."""


class Stages:
    def __init__(self, folder: RunFolder, setup: Setup) -> None:
        self.folder, self.path, self.setup = folder, folder.path, setup
        self.config, self.session = setup.config, setup.session

    @property
    def has_supernet(self) -> bool:
        return self._finished(Trained, self.path / "search") is not None

    def search(self) -> Trained:
        folder = self.path / "search"
        if finished := ranks.on_first(lambda: self._finished(Trained, folder)):
            return finished
        config, supernet = self.config, self.setup.supernet()
        threshold = config.derive.threshold or DEFAULT_THRESHOLD
        loop = Search(
            supernet, self.setup.task, config.search, config.seed, self.setup.device, threshold
        )
        outcome = run_job(loop, folder, self.session)
        if outcome.steps < config.search.steps:
            self.session.note(f"The genotype settled, so the search ended at step {outcome.steps}.")
        result = Trained.of(SUPERNET, outcome)

        def save() -> None:
            write_tensors(
                self.path / SUPERNET,
                "supernet",
                {"trained_on": self.setup.trained_on},
                supernet.state_dict(),
            )
            result.save(folder)

        ranks.on_first(save)
        return result

    @cached_property
    def deriver(self) -> Deriver:
        if not self.has_supernet:
            raise DenseNASError(
                f"{self.path} has no finished search. Run: densenas search --run {self.path}"
            )
        supernet, path = self.setup.supernet(), self.path / SUPERNET
        load_state(supernet, read_tensors(path, "supernet")[1], path)
        return Deriver(supernet.to(self.setup.device), self.setup.task, self.config.seed)

    def derive(self, rule: Rule, *, current: bool = False) -> Derived:
        """With `current`, a model that is made now becomes the run's."""

        def find_or_make() -> Derived:
            if derived := self._finished(Derived, self.path / rule.name):
                self._restore_genotype(derived)
                return derived
            deriver = self.deriver
            self.session.note(f"Deriving by {rule}.")
            genotype, timing = deriver.choose(rule)
            network = deriver.network(genotype, repair=rule.repair)
            derived = self._write_derived(rule.name, str(rule), genotype, network, timing)
            return self._finish(derived, self.path / rule.name, current)

        return ranks.on_first(find_or_make)

    def adopt(self, genotype: Genotype, name: str | None = None) -> Derived:
        """A derivation for a genotype that no rule made. Unless named, it inherits what it can."""
        wiring, inherits = self.setup.wiring, name is None and self.has_supernet
        checked = replace(wiring.genotype(genotype.junctions), shares=genotype.shares)
        digest = hashlib.sha256(json.dumps(checked.junctions).encode()).hexdigest()[:8]
        name = name or ("dense" if checked == wiring.dense() else f"genotype-{digest}")

        def find_or_make() -> Derived:
            derived = self._finished(Derived, self.path / name)
            if derived and (derived.model or not inherits):
                return derived
            repair = self.config.derive.repair
            network = self.deriver.network(checked, repair=repair) if inherits else None
            return self._finish(self._write_derived(name, name, checked, network), self.path / name)

        return ranks.on_first(find_or_make)

    def retrain(
        self, derived: Derived, callbacks: Sequence[Callback] = (), *, current: bool = False
    ) -> Trained:
        config = self.config
        stem = "scratch" if config.retrain.from_scratch else "retrained"
        identity = {
            key: value
            for key, value in self.setup.identity.items()
            if not key.startswith(("search.", "derive."))
        }
        folder = ranks.on_first(lambda: job_folder(self.path / derived.name, stem, identity))
        if finished := ranks.on_first(lambda: self._finished(Trained, folder)):
            return finished
        start, task = self._start(derived), self.setup.retraining_task
        loop = Retraining(start.network, task, config.retrain, config.seed, self.setup.device)
        outcome = run_job(loop, folder, self.session, callbacks)
        result = Trained.of(f"{derived.name}/{folder.name}.safetensors", outcome)

        def save() -> Trained:
            start.save(self.path / result.model)
            return self._finish(result, folder, current)

        return ranks.on_first(save)

    def draw(self, derived: Derived) -> None:
        pictures = [self.path / derived.name / f"blocks.{kind}" for kind in ("svg", "png")]
        try:
            for picture in pictures:
                if ranks.rank() == 0 and not picture.exists():
                    plot(self._genotype(derived), picture)
        except DenseNASError as error:  # no reason to lose the network
            self.session.note(f"No pictures: {error}")

    def point_to(self, result: Trained | Derived) -> None:
        if ranks.rank() == 0 and result.model is not None:
            self.folder.point_to(self.path / result.model)

    def _finished(self, kind: type[Result], folder: Path) -> Result | None:
        """Work whose model has been deleted is done again, from its checkpoint if it has one."""
        result = kind.find(folder)
        return (
            None if result and result.model and not (self.path / result.model).exists() else result
        )

    def _finish(self, result: Result, folder: Path, current: bool = False) -> Result:
        if current:
            self.point_to(result)
        result.save(folder)
        return result

    def _restore_genotype(self, derived: Derived) -> None:
        """A rule's genotype must be what the rule made, so an edit of it is moved aside."""
        path, genotype = self.path / derived.name / "genotype.json", self._genotype(derived)
        with suppress(DenseNASError):
            if Genotype.load(path) == genotype:
                return
        if path.exists():
            digest = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
            aside = path.replace(path.with_name(f"edited-{digest}.json"))
            self.session.note(f"Your edit of the genotype is now {aside}, for retrain --genotype.")
        genotype.save(path)

    def _genotype(self, derived: Derived) -> Genotype:
        return replace(self.setup.wiring.genotype(derived.junctions), shares=derived.shares)

    def _start(self, derived: Derived) -> Model:
        """The model that a retraining starts from."""
        config, blueprint = self.config, self.setup.blueprint
        genotype, trained_on = self._genotype(derived), set(self.setup.trained_on)
        build = blueprint.untrained_supernet if config.retrain.from_scratch else blueprint.supernet
        network = untrained(build(config.seed + SCRATCH_SEED), genotype)
        if not config.retrain.from_scratch:
            assert derived.model is not None
            content, inherited = read_tensors(self.path / derived.model, "model")
            trained_on.update(content["trained_on"])
            held_back = getattr(self.setup.task, "validated_on", {})
            if seen := sorted(held_back[digest] for digest in trained_on & held_back.keys()):
                who = "model" if config.model else "search"
                self.session.note(f"Validation scores too high: the {who} saw {listed(seen)}.")
            # At another scale the tail has another shape, and starts afresh.
            own = network.state_dict()
            fitting = {k: v for k, v in inherited.items() if k in own and own[k].shape == v.shape}
            network.load_state_dict(own | fitting)
            if new := sorted({key.rpartition(".")[0] for key in own.keys() - fitting.keys()}):
                self.session.note(f"New at ×{config.scale}, and so untrained: {listed(new)}.")
        return Model(network, genotype, blueprint, sorted(trained_on))

    def _write_derived(
        self,
        name: str,
        rule: str,
        genotype: Genotype,
        network: nn.Module | None,
        timing: Timing | None = None,
    ) -> Derived:
        setup, model, metrics = self.setup, None, None
        genotype.save(self.path / name / "genotype.json")
        if network is not None:
            model, metrics = f"{name}/inherited.safetensors", validate(network, setup.task)
            trained_on = read_tensors(self.path / SUPERNET, "supernet")[0]["trained_on"]
            Model(network, genotype, setup.blueprint, trained_on).save(self.path / model)
        return Derived(
            **asdict(size_of(genotype, setup.wiring)),
            name=name,
            rule=rule,
            junctions=genotype.junctions,
            shares=genotype.shares,
            model=model,
            metrics=metrics,
            seconds=timing.seconds if timing else None,
            dense_seconds=timing.dense_seconds if timing else None,
        )
