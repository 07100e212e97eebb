"""Search, derive and retrain over a run folder. Each goes on from, or repeats, what is there."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property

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
from densenas.training import ranks
from densenas.training.progress import Callback
from densenas.training.retraining import Retraining
from densenas.training.task import validate
from densenas.training.tensor_files import read_tensors, write_tensors
from densenas.viz.graphs import plot

SUPERNET = "search/supernet.safetensors"
SCRATCH_SEED = 1_000_003
"""Added to the seed from scratch: a genotype gets no help from the start that it was found from."""


class Stages:
    def __init__(self, folder: RunFolder, setup: Setup) -> None:
        self.folder, self.path, self.setup = folder, folder.path, setup
        self.config, self.session = setup.config, setup.session

    @property
    def has_supernet(self) -> bool:
        return Trained.find(self.path / "search") is not None

    def search(self) -> Trained:
        folder = self.path / "search"
        if finished := ranks.on_first(lambda: Trained.find(folder)):
            return finished
        config, supernet = self.config, self.setup.supernet()
        threshold = config.derive.threshold or DEFAULT_THRESHOLD
        loop = Search(
            supernet, self.setup.task, config.search, config.seed, self.setup.device, threshold
        )
        outcome = run_job(loop, folder, self.session)
        if outcome.steps < config.search.steps:
            self.session.note(f"The genotype settled, so the search ended at step {outcome.steps}.")
        result = Trained(SUPERNET, outcome.steps, outcome.metrics)

        def save() -> None:
            write_tensors(self.path / SUPERNET, "supernet", {}, supernet.state_dict())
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

    def derive(self, rule: Rule) -> Derived:
        def make() -> Derived:
            genotype, timing = self.deriver.choose(rule)
            network = self.deriver.network(genotype, repair=rule.repair)
            return self._save_derived(rule.name, str(rule), genotype, network, timing)

        return ranks.on_first(lambda: Derived.find(self.path / rule.name) or make())

    def adopt(self, genotype: Genotype, name: str | None = None) -> Derived:
        """A derivation for a genotype that no rule made. Unless named, it inherits what it can."""
        wiring, inherits = self.setup.wiring, name is None and self.has_supernet
        checked = replace(wiring.genotype(genotype.junctions), shares=genotype.shares)
        digest = hashlib.sha256(json.dumps(checked.junctions).encode()).hexdigest()[:8]
        name = name or ("dense" if checked == wiring.dense() else f"genotype-{digest}")

        def make() -> Derived:
            repair = self.config.derive.repair
            network = self.deriver.network(checked, repair=repair) if inherits else None
            return self._save_derived(name, name, checked, network)

        return ranks.on_first(lambda: Derived.find(self.path / name) or make())

    def retrain(self, derived: Derived, callbacks: Sequence[Callback] = ()) -> Trained:
        config = self.config
        stem = "scratch" if config.retrain.from_scratch else "retrained"
        identity = {
            key: value
            for key, value in self.setup.identity.items()
            if not key.startswith(("search.", "derive."))
        }
        folder = ranks.on_first(lambda: job_folder(self.path / derived.name, stem, identity))
        if finished := ranks.on_first(lambda: Trained.find(folder)):
            return finished
        start, task = self._start(derived), self.setup.retraining_task
        loop = Retraining(start.network, task, config.retrain, config.seed, self.setup.device)
        outcome = run_job(loop, folder, self.session, callbacks)
        result = Trained(
            f"{derived.name}/{folder.name}.safetensors", outcome.steps, outcome.metrics
        )

        def save() -> None:
            start.save(self.path / result.model)
            result.save(folder)

        ranks.on_first(save)
        return result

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

    def _genotype(self, derived: Derived) -> Genotype:
        return replace(self.setup.wiring.genotype(derived.junctions), shares=derived.shares)

    def _start(self, derived: Derived) -> Model:
        """The model that a retraining starts from."""
        config, blueprint = self.config, self.setup.blueprint
        genotype, trained_on = self._genotype(derived), set(self.setup.trained_on)
        network = untrained(blueprint.untrained_supernet(config.seed + SCRATCH_SEED), genotype)
        if not config.retrain.from_scratch:
            assert derived.model is not None
            content, inherited = read_tensors(self.path / derived.model, "model")
            trained_on.update(content["trained_on"])
            # At another scale the tail has another shape, and starts afresh.
            own = network.state_dict()
            fitting = {k: v for k, v in inherited.items() if k in own and own[k].shape == v.shape}
            network.load_state_dict(own | fitting)
        return Model(network, genotype, blueprint, sorted(trained_on))

    def _save_derived(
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
            Model(network, genotype, setup.blueprint, setup.trained_on).save(self.path / model)
        derived = Derived(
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
        derived.save(self.path / name)
        return derived
