"""Training one of a run's derivations, from its inherited weights or from scratch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from densenas.runs.jobs import job_folder, run_job
from densenas.runs.model_file import Model
from densenas.runs.results import Derived, Trained
from densenas.runs.stages.open_run import OpenRun
from densenas.space.derived import untrained
from densenas.tasks.sr.listing import listed
from densenas.training import ranks
from densenas.training.progress import Callback
from densenas.training.retraining import Retraining
from densenas.training.tensor_files import read_tensors

SCRATCH_SEED = 1_000_003
"""Added to the seed from scratch: a genotype gets no help from the start that it was found from."""


def train_derived(
    run: OpenRun, derived: Derived, callbacks: Sequence[Callback] = (), *, current: bool = False
) -> Trained:
    """With `current`, a model that is made now becomes the run's."""
    setup, config = run.setup, run.config
    stem = "scratch" if config.retrain.from_scratch else "retrained"
    identity = {
        key: value
        for key, value in setup.identity.items()
        if not key.startswith(("search.", "derive."))
    }
    parent = run.path / derived.name
    folder = ranks.on_first(lambda: job_folder(parent, stem, identity, _own_places(run)))
    if finished := ranks.on_first(lambda: run.finished(Trained, folder)):
        return finished
    model = (_from_scratch if config.retrain.from_scratch else _inherited)(run, derived)
    task = setup.retraining_task
    loop = Retraining(model.network, task, config.retrain, config.seed, setup.device)
    outcome = run_job(loop, folder, run.session, callbacks)
    result = Trained.of(f"{derived.name}/{folder.name}.safetensors", outcome)

    def save() -> Trained:
        model.save(run.path / result.model)
        return run.finish(result, folder, current)

    return ranks.on_first(save)


def _own_places(run: OpenRun) -> dict[str, Any]:
    stored, own = run.folder.read()["settings"], run.config.flat()
    return {key: own[key] for key in ("data.train", "data.val") if own[key] != stored[key]}


def _from_scratch(run: OpenRun, derived: Derived) -> Model:
    blueprint, genotype = run.setup.blueprint, derived.genotype(run.setup.wiring)
    network = untrained(blueprint.untrained_supernet(run.config.seed + SCRATCH_SEED), genotype)
    return Model(network, genotype, blueprint, run.setup.trained_on)


def _inherited(run: OpenRun, derived: Derived) -> Model:
    assert derived.model is not None
    setup, config = run.setup, run.config
    genotype = derived.genotype(setup.wiring)
    network = untrained(setup.blueprint.supernet(config.seed + SCRATCH_SEED), genotype)
    content, state = read_tensors(run.path / derived.model, "model")
    if new := _load_what_fits(network, state):
        run.session.note(f"New at ×{config.scale}, and so untrained: {listed(new)}.")
    trained_on = {*setup.trained_on, *content["trained_on"]}
    held_back = getattr(setup.task, "validated_on", {})
    if seen := sorted(held_back[digest] for digest in trained_on & held_back.keys()):
        who = "model" if config.model else "search"
        run.session.note(f"Validation scores too high: the {who} saw {listed(seen)}.")
    return Model(network, genotype, setup.blueprint, sorted(trained_on))


def _load_what_fits(network: nn.Module, state: dict[str, Tensor]) -> list[str]:
    """Returns the layers that are left as they were: at another scale, a tail of another shape."""
    own = network.state_dict()
    fitting = {k: v for k, v in state.items() if k in own and own[k].shape == v.shape}
    network.load_state_dict(own | fitting)
    return sorted({key.rpartition(".")[0] for key in own.keys() - fitting.keys()})
