"""The model's scores beside its references, on test sets and on the validation samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from densenas.report.contents import Contents
from densenas.report.materials import Materials
from densenas.runs.blueprint import load_state
from densenas.runs.model_file import Model
from densenas.runs.scoring import Row, baseline_metrics
from densenas.runs.stages import SUPERNET
from densenas.runs.start import KEPT
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.evaluation import Scores, ScoringSet
from densenas.tasks.sr.task import SuperResolution
from densenas.training.tensor_files import read_tensors

Metrics = dict[str, float]


@dataclass(frozen=True)
class Board:
    """Scores on one set of samples."""

    samples: str
    """Such as `Set5 (5 images)`."""
    model: Metrics
    dense: Metrics | None
    bicubic: Metrics | None
    start: Metrics | None
    """Of the model that a fine-tuning started from."""
    seen: int
    """How many of the images the model was trained on."""
    is_validation: bool = False


def validation_board(contents: Contents, materials: Materials) -> Board | None:
    if contents.metrics is None:
        return None
    setup, model, search = materials.setup, materials.model, contents.search
    samples, seen = f"the validation {'images' if contents.is_of_images else 'samples'}", 0
    if setup and isinstance(setup.task, SuperResolution):
        held = setup.task.validated_on
        samples = counted(len(held), "validation image")
        seen = len(held.keys() & (model.trained_on if model else ()))
    # Without a search, a teacher would be scored against itself.
    fair = search and contents.search_is_comparable and (search.steps or not contents.distils)
    dense = search.metrics if search and fair else None
    bicubic = baseline_metrics(setup) if setup else None
    result = contents.training and contents.training.result
    start = result.metrics_at_start if result and _goes_on_from_a_model(contents) else None
    return Board(samples, contents.metrics, dense, bicubic, start, seen, is_validation=True)


def boards_on(
    sets: Sequence[ScoringSet], contents: Contents, materials: Materials, scored: Sequence[Row]
) -> list[Board]:
    """`scored` has bicubic's row and the model's for each set, if those are known already."""
    if not sets or (model := materials.model) is None:
        return []
    dense, start = None if scored else _supernet(contents, model), None
    if _goes_on_from_a_model(contents):
        start = Model.open(contents.path / KEPT, materials.code.get("space.name")).network
    device, names = next(model.network.parameters()).device, set_names([s.folder for s in sets])
    boards = []
    for number, (images, name) in enumerate(zip(sets, names, strict=True)):
        bicubic, ours = scored[2 * number : 2 * number + 2] or (
            images.score(Bicubic(images.scale)),
            images.score(model.network, model.trained_on),
        )
        of_dense, of_start = (
            None if other is None else _metrics(images.score(other.to(device)))
            for other in (dense, start)
        )
        samples, seen = f"{name} ({counted(ours.images, 'image')})", len(ours.seen)
        boards.append(Board(samples, _metrics(ours), of_dense, _metrics(bicubic), of_start, seen))
    return boards


def set_names(folders: Sequence[Path]) -> list[str]:
    """No more of each path than tells them apart.

    >>> set_names([Path("/data/Set5/HR"), Path("/data/Set14/HR")]), set_names([Path("/data/Set5")])
    (['Set5/HR', 'Set14/HR'], ['Set5'])
    """
    paths = [folder.absolute().parts for folder in folders]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [Path(*parts[-depth:]).as_posix() for parts in paths]


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _metrics(scores: Scores) -> Metrics:
    return {"psnr": scores.psnr, "ssim": scores.ssim, "linf": scores.linf}


def _goes_on_from_a_model(contents: Contents) -> bool:
    """At that model's own scale, so that its score is one to beat."""
    identity = contents.model_identity
    inherits = contents.fine_tunes and not identity["retrain.from_scratch"]
    return inherits and identity["scale"] == contents.derived_scale


def _supernet(contents: Contents, model: Model) -> nn.Module | None:
    path = contents.path / SUPERNET
    if not path.exists() or model.blueprint.scale != contents.identity["scale"]:
        return None
    supernet = model.blueprint.supernet()
    load_state(supernet, read_tensors(path, "supernet")[1], path)
    return supernet.eval()
