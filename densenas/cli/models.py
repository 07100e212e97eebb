"""The commands that describe models and spaces. Heavy imports wait until one is called."""

import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from densenas.cli import summaries
from densenas.cli.command import ModelName, ModelSpace, Output, Overwrite, Run, command
from densenas.cli.terminal import say, show_table
from densenas.errors import DenseNASError, refuse_existing
from densenas.models import config_of, file_of
from densenas.models.cards import cards
from densenas.runs.configuration.overrides import Overrides, from_flags
from densenas.runs.session import Session


@command()
def plot(
    session: Session,
    out: Annotated[
        Path | None, Option(metavar="FILE", help=".svg, .png, .pdf or .dot. Default: by the model.")
    ] = None,
    block: Annotated[
        str | None, Option(metavar="NAME", help="One block or cascade, by name or number.")
    ] = None,
    layers: Annotated[bool, Option("--layers", help="What each layer kept, and its cost.")] = False,
    model: ModelName = None,
    run: Run = None,
    space: ModelSpace = None,
    overwrite: Overwrite = False,
) -> Output:
    """Draw the blocks of a model.

    --model also takes a genotype.json.

    Example: densenas plot --block 1 --out block.png
    """
    from densenas.runs.model_files.model_file import ModelFile, is_shipped, model_name, model_path
    from densenas.runs.results import DerivationResult
    from densenas.space.genotype import Genotype
    from densenas.viz.graphs import plot

    path = model_path(name := model_name(model, run, session))
    is_genotype, in_run = path.suffix.lower() == ".json", (path.parent / "result.json").exists()
    found = None if is_genotype else ModelFile.load(path, space)
    subject: Any = found.blueprint.outlined(found.genotype) if found else Genotype.load(path)
    derived = DerivationResult.find(path.parent) if in_run and found else None
    kind = (
        "layers" if derived and derived.layers and (layers or not subject.junctions) else "blocks"
    )
    if derived and kind == "layers":
        subject = derived.drawable()
    elif layers:
        raise DenseNASError("--layers needs a model in the run that derived it. Drop it.")
    stem = "-".join(filter(None, [kind if in_run else path.stem, block])).replace("/", "-")
    picture = out or (Path() if is_shipped(name) else path.parent) / f"{stem}.svg"
    if out or is_genotype or not (in_run and picture.exists()):  # A run's own is up to date.
        refuse_existing(picture, overwrite)
        plot(subject, picture, block)
    return {"picture": picture}, lambda: say(f"Picture: {picture}")


@command()
def export(
    session: Session,
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    model: ModelName = None,
    run: Run = None,
    half: Annotated[bool, Option("--half", help="float16 weights, input and output.")] = False,
    free_batch: Annotated[bool, Option("--free-batch", help="Take any batch size.")] = False,
    int8: Annotated[
        bool, Option("--int8", help="8 bits, with measured speed and quality.")
    ] = False,
    max_drop: Annotated[
        float | None,
        Option(min=0, metavar="X", help="What --int8 may lose. Default: 0.1 dB, or one point."),
    ] = None,
    cpu: Annotated[
        str | None, Option(metavar="vnni", help="For --int8: the only CPUs that will run the file.")
    ] = None,
    runtime: Annotated[
        str | None, Option(metavar="NAME", help="For --int8: onnx (default) or openvino.")
    ] = None,
    data: Annotated[
        list[Path] | None, Option(metavar="DIR", help="For --int8. Default: the run's images.")
    ] = None,
    task: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="For --int8: the task, if it is your own.")
    ] = None,
    space: ModelSpace = None,
    overwrite: Overwrite = False,
) -> Output:
    """Write a model as one ONNX file.

    A super-resolution model takes float 1×3×H×W in 0..1, for any H and W.

    Example: densenas export --out model.onnx
    """
    from densenas.accelerating.api import export
    from densenas.deploy.onnx_graph import require_onnx
    from densenas.runs.from_model import task_of
    from densenas.runs.model_files.model_file import ModelFile, model_name, model_path

    refuse_existing(out, overwrite)
    if out.suffix.lower() != ".onnx":
        raise DenseNASError(f"--out must end in .onnx, which {out} does not.")
    given = {"max_drop": max_drop, "cpu": cpu, "runtime": runtime}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if (data or task or options) and not int8:
        names = "--data, --task, --max-drop, --cpu and --runtime"
        raise DenseNASError(f"{names} go with --int8. Add that, or drop them.")
    require_onnx()
    file = model_path(model_name(model, run, session))
    found = ModelFile.open(file, space)
    flags = {
        "space.name": ("--space", space),
        "task": ("--task", task),
        "data.train": ("--data", data),
    }
    calibration = task_of(found, file, from_flags(flags), session) if int8 else None
    # Its speed is measured at the size at which its costs are counted.
    example = found.blueprint.cost_example("cpu") if int8 else found.blueprint.example()
    with warnings.catch_warnings(record=True) as caught:
        measured = export(
            found.network,
            example,
            out,
            half=half,
            free_batch=free_batch,
            int8=calibration,
            callbacks=[session.progress],
            **options,
        )
    session.note(*(str(warning.message) for warning in caught if warning.category is UserWarning))
    if measured is None:
        return {"onnx": out}, lambda: say(f"Wrote {out}")
    return {"onnx": out} | measured.to_dict(), lambda: say(str(measured))


@command("space", "task", "preset", "scale")
def info(
    given: Overrides,
    session: Session,
    model: ModelName = None,
    run: Run = None,
    genotype: Annotated[
        Path | None, Option(metavar="FILE", help="With --space: count this genotype.")
    ] = None,
) -> Output:
    """Count connections, parameters and multiply-accumulates (MACs).

    MACs are for a 720p picture, or for one sample of your own task.

    Example: densenas info --space asdcb --preset paper
    """
    from densenas.runs.commands import size

    found = size(model, run, given, genotype, session)
    return found, lambda: summaries.show_size(found)


@command()
def spaces() -> Output:
    """List the installed search spaces, with their options.

    Example: densenas spaces
    """
    from densenas.runs.configuration.spaces import Space, installed_spaces
    from densenas.runs.configuration.tasks import plugin_class

    found = [Space(name, plugin_class()().space_options()) for name in installed_spaces()]
    rows = [(space.name, space.summary, ", ".join(space.defaults)) for space in found]
    return (
        {space.name: {"summary": space.summary, "options": space.defaults} for space in found},
        lambda: show_table(["Space", "", "Options, for --set space.NAME=VALUE"], rows, labels=3),
    )


@command()
def models() -> Output:
    """List the trained models that come with densenas, for --model.

    Example: densenas models
    """
    found = cards()
    files = {c.name: {"file": file_of(c.name), "config": config_of(c.name)} for c in found}
    return {c.name: asdict(c) | files[c.name] for c in found}, lambda: summaries.show_cards(found)
