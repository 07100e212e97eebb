"""A run's derivations: each a folder with a genotype, its pictures and its inherited weights."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property

from torch import nn

from densenas.deploy.latency import Timing
from densenas.errors import DenseNASError
from densenas.runs.blueprint import load_state
from densenas.runs.model_file import Model
from densenas.runs.results import Derived, size_of
from densenas.runs.stages import SUPERNET
from densenas.runs.stages.open_run import OpenRun
from densenas.runs.stages.search import has_supernet
from densenas.shrinking.derivation import Deriver
from densenas.shrinking.rule import Rule
from densenas.space.genotype import Genotype
from densenas.tasks.base import validate
from densenas.training import ranks
from densenas.training.tensor_files import read_tensors
from densenas.viz.graphs import plot


class Derivations:
    """They share one `deriver`, and so what it has measured."""

    def __init__(self, run: OpenRun) -> None:
        self.run = run

    @cached_property
    def deriver(self) -> Deriver:
        run = self.run
        if not has_supernet(run):
            raise DenseNASError(
                f"{run.path} has no finished search. Run: densenas search --run {run.path}"
            )
        supernet, path = run.setup.supernet(), run.path / SUPERNET
        load_state(supernet, read_tensors(path, "supernet")[1], path)
        return Deriver(supernet.to(run.setup.device), run.setup.task, run.config.seed)

    def derive(self, rule: Rule, *, current: bool = False) -> Derived:
        """With `current`, a model that is made now becomes the run's."""
        run, folder = self.run, self.run.path / rule.name

        def find_or_make() -> Derived:
            if derived := run.finished(Derived, folder):
                self._restore_genotype(derived)
                return derived
            deriver = self.deriver
            run.session.note(f"Deriving by {rule}.")
            genotype, timing = deriver.choose(rule)
            network = deriver.network(genotype, repair=rule.repair)
            derived = self._write(rule.name, str(rule), genotype, network, timing)
            return run.finish(derived, folder, current)

        return ranks.on_first(find_or_make)

    def adopt(self, genotype: Genotype, name: str | None = None) -> Derived:
        """A derivation for a genotype that no rule made. Unless named, it inherits what it can."""
        run = self.run
        wiring, inherits = run.setup.wiring, name is None and has_supernet(run)
        checked = replace(wiring.genotype(genotype.junctions), shares=genotype.shares)
        digest = hashlib.sha256(json.dumps(checked.junctions).encode()).hexdigest()[:8]
        name = name or ("dense" if checked == wiring.dense() else f"genotype-{digest}")

        def find_or_make() -> Derived:
            derived = run.finished(Derived, run.path / name)
            if derived and (derived.model or not inherits):
                return derived
            repair = run.config.derive.repair
            network = self.deriver.network(checked, repair=repair) if inherits else None
            return run.finish(self._write(name, name, checked, network), run.path / name)

        return ranks.on_first(find_or_make)

    def draw(self, derived: Derived) -> None:
        run = self.run
        pictures = [run.path / derived.name / f"blocks.{kind}" for kind in ("svg", "png")]
        try:
            for picture in pictures:
                if ranks.rank() == 0 and not picture.exists():
                    plot(derived.genotype(run.setup.wiring), picture)
        except DenseNASError as error:  # no reason to lose the network
            run.session.note(f"No pictures: {error}")

    def _restore_genotype(self, derived: Derived) -> None:
        """A rule's genotype must be what the rule made, so an edit of it is moved aside."""
        run = self.run
        path = run.path / derived.name / "genotype.json"
        genotype = derived.genotype(run.setup.wiring)
        with suppress(DenseNASError):
            if Genotype.load(path) == genotype:
                return
        if path.exists():
            digest = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
            aside = path.replace(path.with_name(f"edited-{digest}.json"))
            run.session.note(f"Your edit of the genotype is now {aside}, for retrain --genotype.")
        genotype.save(path)

    def _write(
        self,
        name: str,
        rule: str,
        genotype: Genotype,
        network: nn.Module | None,
        timing: Timing | None = None,
    ) -> Derived:
        path, setup, model, metrics = self.run.path, self.run.setup, None, None
        genotype.save(path / name / "genotype.json")
        if network is not None:
            model, metrics = f"{name}/inherited.safetensors", validate(network, setup.task)
            trained_on = read_tensors(path / SUPERNET, "supernet")[0]["trained_on"]
            Model(network, genotype, setup.blueprint, trained_on).save(path / model)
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
