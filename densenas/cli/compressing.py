"""`accelerate` and `shrink`: a model by name, data by path. Heavy imports wait for a call."""

import itertools
import os
import re
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import densenas
from densenas.cli.command import Device, ModelSpace, Output, Overwrite, command, seconds
from densenas.cli.terminal import TerminalSession, say
from densenas.errors import DenseNASError, Stopped, refuse_existing

if TYPE_CHECKING:
    from densenas.sources.source import ModelSource

_MODEL = (
    "A name or folder of timm, transformers or sentence-transformers; a checkpoint of ultralytics "
    "or spandrel; a shipped model, model file or run folder; or file.py:name."
)
_DATA = "A folder of pictures, a file of text (lines, CSV, TSV, JSONL), or batches as file.py:name."
_COLUMN = "The column or key of the text, by name or number. Give it twice for pairs."
_MAX_DROP = "What the result may lose: 0.01 is one point of accuracy."
_OUTPUTS = (
    "classes, tags, embeddings, next-token, detections, upscaling or values. Default: by the model."
)
_SIZE = "The size of the pictures, or the length of text, for which to be fast."
_MOVES = "Only these moves, such as width,heads."
_WEIGHTS = "The weights of a file.py:name."
_PROTECT = "A module to leave as it is. Repeatable."

Runtime = Literal["onnx", "openvino"]
Model = Annotated[str, Argument(metavar="MODEL", help=_MODEL)]
Data = Annotated[str, Option("--data", metavar="PATH", help=_DATA)]
MaxDrop = Annotated[float | None, Option(min=0, metavar="X", help=_MAX_DROP)]
Samples = Annotated[int, Option(min=1, metavar="N", help="The most samples to take from the data.")]


@dataclass(frozen=True, kw_only=True)
class Shared:
    """The options of both commands."""

    column: Annotated[list[str] | None, Option(metavar="NAME", help=_COLUMN)] = None
    outputs: Annotated[str | None, Option(metavar="KIND", help=_OUTPUTS)] = None
    input_size: Annotated[str | None, Option(metavar="WxH", help=_SIZE)] = None
    moves: Annotated[str | None, Option(metavar="A,B", help=_MOVES)] = None
    protect: Annotated[list[str] | None, Option(metavar="NAME", help=_PROTECT)] = None
    weights: Annotated[Path | None, Option(metavar="FILE", help=_WEIGHTS)] = None
    space: ModelSpace = None
    seed: Annotated[int, Option(min=0, metavar="N", help="The random seed.")] = 0
    device: Device = "auto"
    overwrite: Overwrite = False


@command()
def accelerate(
    session: TerminalSession,
    shared: Shared,
    model: Model,
    data: Data,
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    max_drop: MaxDrop = None,
    runtime: Annotated[Runtime, Option(help="Where the file will run.")] = "onnx",
    time_limit: Annotated[
        str | None, Option(metavar="TIME", help="Keep the best so far after 90s, 30m or 4h.")
    ] = None,
    cpu: Annotated[
        str | None, Option(metavar="vnni|arm", help="The file need only be right on such a CPU.")
    ] = None,
    threads: Annotated[int, Option(min=1, metavar="N", help="On how many to be fast.")] = 1,
    chart: Annotated[
        Path | None, Option(metavar="FILE", help="Draw each candidate's speed against its quality.")
    ] = None,
    samples: Samples = 1000,
) -> Output:
    """Write the fastest ONNX file within a loss of quality.

    It chooses structured pruning and int8 together, with no labels, and by default loses at most
    one point. Ctrl-C keeps the best so far.

    Example: densenas accelerate timm/densenet121.ra_in1k --data photos --out fast.onnx
    """
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise DenseNASError(f"--out must be a file that ends in .onnx, which {out} is not.")
    _require_writable(out, shared.overwrite)
    if chart:
        _require_writable(chart, shared.overwrite, "--chart")
    limit = seconds(time_limit, "--time-limit") if time_limit else None
    source, batches = _opened(session, model, data, samples, shared, exports=True)
    from densenas.sources.output_files import annotate_onnx

    with _reporting(session):
        result = densenas.accelerate(
            source.model.float(),
            batches,
            out,
            max_drop=max_drop,
            runtime=runtime,
            outputs=shared.outputs or source.outputs,
            samples=samples,
            time_limit=limit,
            cpu=cpu,
            threads=threads,
            input_size=shared.input_size,
            moves=shared.moves,
            protect=shared.protect or (),
            chart=chart,
            seed=shared.seed,
            device=shared.device,
            callbacks=[session.progress],
        )
    annotate_onnx(out, source)
    document = result.to_dict() | {"out": out, "preprocessing": source.expects}
    document["bytes"] = out.stat().st_size  # with its metadata
    return document, lambda: say(f"{result}\nThe input of {out} is {source.expects}")


@command()
def shrink(
    session: TerminalSession,
    shared: Shared,
    model: Model,
    data: Data,
    out: Annotated[
        Path,
        Option(metavar="PATH", help="A folder for transformers, or a .onnx, .safetensors or .pt."),
    ],
    budget: Annotated[
        str | None, Option(metavar="B", help="A share (50%), a count (200K) or a time (20ms).")
    ] = None,
    max_drop: MaxDrop = None,
    cost: Annotated[
        str | None, Option(metavar="NAME", help="What to save: params (default), macs or latency.")
    ] = None,
    runtime: Annotated[
        str | None, Option(metavar="NAME", help="Where latency is timed: torch, onnx, openvino.")
    ] = None,
    samples: Samples = 512,
    steps: Annotated[int, Option(min=0, metavar="N", help="Of distillation afterwards.")] = 0,
) -> Output:
    """Prune a trained model to a budget, with no labels.

    A folder is portable: transformers and sentence-transformers load it without densenas.

    Example: densenas shrink dslim/bert-base-NER --data sentences.txt --budget 70% --out small
    """
    if (budget is None) == (max_drop is None):
        raise DenseNASError("Give either a --budget such as 50%, or a --max-drop such as 0.01.")
    _require_writable(out, shared.overwrite)
    is_onnx = out.suffix.lower() == ".onnx"
    rule: dict[str, Any] = {"budget": budget, "cost": cost}
    rule |= {"moves": shared.moves, "protect": shared.protect}
    rule["runtime"] = runtime or ("onnx" if is_onnx and cost == "latency" else None)
    rule["input_size"] = shared.input_size if cost == "latency" else None
    rule = {name: value for name, value in rule.items() if value is not None}
    from densenas.shrinking.config import Rule

    Rule(**rule)  # refused before a model is downloaded
    source, batches = _opened(session, model, data, samples, shared, exports=is_onnx)
    from densenas.sources.output_files import format_of, write
    from densenas.sources.source import FOLDER

    portable, examples = format_of(out, source) == FOLDER, batches
    if isinstance(batches, Iterator):  # It will be spent before the result is written.
        examples = list(itertools.islice(batches, 1))
        batches = itertools.chain(examples, batches)
    with _reporting(session):
        small = densenas.shrink(
            source.model,
            batches,
            outputs=shared.outputs or source.outputs,
            max_drop=max_drop,
            portable=portable,
            samples=samples,
            steps=steps,
            seed=shared.seed,
            device=shared.device,
            callbacks=[session.progress],
            **rule,
        )
        use = write(small.model, source, examples, out)
    costs = asdict(small.cost) | {f"dense_{k}": n for k, n in asdict(small.dense_cost).items()}
    document = {"out": out, "portable": portable, **costs, "timing": small.timing}
    document |= {"fidelity": small.fidelity, "preprocessing": source.expects}
    return document, lambda: say(f"{small}\nWrote {out}. {use}")


def _require_writable(out: Path, overwrite: bool, flag: str = "--out") -> None:
    if not out.is_dir() or any(out.iterdir()):
        refuse_existing(out, overwrite, flag)
    parent = next(filter(Path.exists, out.absolute().parents), out)
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise DenseNASError(f"{parent} is no folder that can be written to. Give another {flag}.")


def _opened(
    session: TerminalSession, model: str, data: str, samples: int, shared: Shared, *, exports: bool
) -> tuple["ModelSource", Any]:
    """The model and its batches. The data is checked first, since the model may be a download."""
    from densenas.sources.data import sampled_data

    input_size, columns = shared.input_size, shared.column or ()
    sides = re.fullmatch(r"([1-9]\d{0,3})(?:[x×]([1-9]\d{0,3}))?", (input_size or "1").lower())
    if sides is None:
        raise DenseNASError(f"--input-size takes a size such as 640x360, not '{input_size}'.")
    size = (int(sides[1]), int(sides[2] or sides[1])) if input_size else None
    is_code = ".py:" in data or data.endswith(".py")
    found = None if is_code else sampled_data(Path(data), columns, samples, shared.seed, session)
    from densenas.deploy.onnx_graph import require_onnx
    from densenas.sources.opening import open_source, user_data

    if exports:
        require_onnx()
    source = open_source(model, size, shared.weights, shared.space)
    if found is None:
        source.expects = f"like the batches of {Path(data).name}."
    return source, user_data(data) if found is None else source.batches(found)


@contextmanager
def _reporting(session: TerminalSession) -> Iterator[None]:
    """Warnings become notes. The library keeps the best so far on a KeyboardInterrupt."""

    def interrupt(number: int, _: object) -> None:
        session.signal, session.status = number, 128 + number
        raise KeyboardInterrupt

    def note(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        session.note(str(message) if category is UserWarning else "")

    for number in (signal.SIGINT, signal.SIGTERM):  # The session puts its own back.
        signal.signal(number, interrupt)
    with warnings.catch_warnings():
        warnings.showwarning = note
        try:
            yield
        except KeyboardInterrupt:
            raise Stopped("Stopped.") from None
