"""What `info`, `plot` and `export` do with a model or a space."""

from pathlib import Path

from densenas.deploy.onnx_file import export, require_onnx
from densenas.errors import DenseNASError
from densenas.runs.config import Request
from densenas.runs.model_choice import model_name
from densenas.runs.model_file import Model
from densenas.runs.model_names import is_shipped, model_path
from densenas.runs.opening import asks_for_another_network
from densenas.runs.results import Size, size_of
from densenas.runs.session import Session
from densenas.runs.setup import Setup
from densenas.space.genotype import Genotype
from densenas.viz.graphs import plot


def size(
    model: str | None, run: Path | None, request: Request, genotype: Path | None, session: Session
) -> Size:
    """Of a model, or of a space if the request describes one."""
    for key, given in request.given.items():
        if given.is_flag and key.partition(".")[0] not in ("space", "task", "preset", "scale"):
            raise DenseNASError(f"{key} has no bearing on a network's size. Drop it.")
    settings = [g.origin for key, g in request.given.items() if key not in ("space.name", "task")]
    settings += ["--genotype"] if genotype else []
    if not (model or run) and (settings or (request.given and asks_for_another_network(request))):
        wiring = Setup(request.resolve(), session).wiring
        return size_of(wiring.load_genotype(genotype) if genotype else wiring.dense(), wiring)
    if settings:
        raise DenseNASError(f"A model has its settings in it. Give a model or {settings[0]}.")
    path = model_path(model_name(model, run, session))
    found = Model.open(path, request.value("space.name"))
    return size_of(found.genotype, found.wiring)


def plot_model(
    name: str, space: str | None, out: Path | None, block: str | None, overwrite: bool
) -> Path:
    """Without `out` the picture goes beside the model, or for a shipped one, here."""
    path = model_path(name)
    genotype = Genotype.load(path) if path.suffix == ".json" else Model.open(path, space).genotype
    if out is None:
        in_run = (path.parent / "result.json").exists()
        stem = "-".join(filter(None, ["blocks" if in_run else path.stem, block]))
        folder = Path() if is_shipped(name) else path.parent
        out = folder / f"{stem.replace('/', '-')}.svg"
        if out.exists() and in_run and path.suffix != ".json":
            return out
    if not overwrite:
        refuse_existing(out)
    plot(genotype, out, block)
    return out


def export_model(name: str, space: str | None, out: Path, half: bool, free_batch: bool) -> None:
    if out.suffix.lower() != ".onnx":
        raise DenseNASError(f"--out must end in .onnx, which {out} does not.")
    require_onnx()
    model = Model.open(model_path(name), space)
    export(model.network, model.blueprint.example(), out, half=half, free_batch=free_batch)


def refuse_existing(out: Path) -> None:
    if out.exists():
        raise DenseNASError(f"{out} exists already. Give another --out, or add --overwrite.")
