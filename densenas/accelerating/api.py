"""`accelerate` and `export`. What needs the onnx extra is imported once that is found."""

import math
import time
import warnings
from collections.abc import Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from densenas.accelerating.options import AccelerationOptions
from densenas.accelerating.result import Acceleration
from densenas.deploy.flat_model import as_feed
from densenas.deploy.onnx_graph import flattened, onnx_graph, require_onnx
from densenas.deploy.serialised import write_graph
from densenas.errors import DenseNASError, first_line
from densenas.shrinking.calibration.samples import Data
from densenas.shrinking.config import Rule
from densenas.shrinking.pipeline import repeatable
from densenas.training.devices import pick_device
from densenas.training.progress import Callback, Progress
from densenas.viz.canvas import picture_format


class _OutOfTime(BaseException):
    """Like Ctrl-C, it passes the handlers that take a model's error for a verdict."""


def accelerate(
    model: nn.Module,
    data: Data,
    out: str | PathLike[str],
    *,
    max_drop: float | None = None,
    runtime: str = "onnx",
    outputs: str | None = None,
    samples: int = 1000,
    time_limit: float | None = None,
    cpu: str | None = None,
    threads: int = 1,
    input_size: str | None = None,
    moves: Sequence[str] | str | None = None,
    protect: Sequence[str] | str = (),
    chart: str | PathLike[str] | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    callbacks: Sequence[Callback] = (),
) -> Acceleration:
    """Writes the fastest ONNX file that it finds within `max_drop`, by pruning and int8 together.

    `out` is always the best so far, so Ctrl-C loses nothing. `model` is left as it is.

    Args:
        data: a task or unlabelled batches, as for `shrink`. Speed is that of the first sample.
        max_drop: in the unit of the task's metric, or else of the kind of output. The default is
            one point, and for an upscaler 0.1 dB.
        runtime: `onnx` or `openvino`, in which candidates are timed and judged, on this CPU.
        outputs: the kind of output, if it is not to be recognised.
        time_limit: seconds after which to stop with the best so far.
        cpu: `vnni` or `arm`, if the file will run on no other. It is then a little more exact.
        threads: on which to be fast. The file is no slower than float32 on all cores either.
        input_size: at which to be fast, such as `640x360`, or a length.
        chart: a .svg, .png or .pdf for each candidate's speed against its quality.
        device: on which pruning measures and reconstructs.

    >>> import os, tempfile, torch, densenas
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    >>> out = os.path.join(tempfile.mkdtemp(), "fast.onnx")
    >>> fast = densenas.accelerate(model, torch.randn(100, 4), out, max_drop=0.05)
    >>> fast.speed_up >= 1, fast.drop <= 0.05
    (True, True)
    """
    rule = Rule(cost="latency").but(input_size=input_size, moves=moves, protect=protect)
    options = AccelerationOptions().but(
        max_drop=max_drop,
        runtime=runtime,
        cpu=cpu,
        threads=threads,
        outputs=outputs,
        samples=samples,
        input_size=rule.input_size,
        time_limit=time_limit,
        seed=seed,
    )
    rule, device = rule.but(samples=samples, outputs=outputs), pick_device(device)
    if chart is not None:
        picture_format(Path(chart), ("svg", "png", "pdf"))
    deadline = time.monotonic() + (time_limit or math.inf)

    def watch_the_clock(progress: Progress) -> None:
        if time.monotonic() > deadline:
            raise _OutOfTime

    require_onnx()
    from densenas.accelerating.accelerator import Accelerator

    write, callbacks = partial(write_graph, path=Path(out)), [*callbacks, watch_the_clock]
    with repeatable(seed, device):
        search = Accelerator(model, data, None, options, callbacks, write, rule.protect)
        try:
            search.quantise()
            try:
                search.prune(rule, device)
            except Exception as error:  # The file so far is good, and must not be lost.
                search.notes.append(f"It could not be pruned further. {first_line(error)}")
        except (KeyboardInterrupt, _OutOfTime) as stop:
            cause = "time ran out" if isinstance(stop, _OutOfTime) else "it was interrupted"
            search.notes.append(f"This is the best so far: {cause}.")
            write(search.graph)
    result = search.result(Path(out))
    if chart is not None:
        result.plot(chart)
    return result


def export(
    model: nn.Module,
    example_input: Any,
    out: str | PathLike[str],
    *,
    half: bool = False,
    free_batch: bool = False,
    int8: Data | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Acceleration | None:
    """Writes `model`, in eval mode, as ONNX. Height, width and length are free where it allows.

    A single input is called `input`, and a single output `output`. Several are named after the
    parameters of `forward`, and after the keys or fields of what it returns.

    Args:
        example_input: a tensor, a tuple of arguments, or a dict of keyword arguments.
        half: inputs and outputs in float16, and all weights and layers that fit its range.
        free_batch: take any batch size, not only the example's.
        int8: a task or unlabelled batches, on which to calibrate and judge 8-bit weights and
            activations. The batch size is then free. If int8 is not faster at the example's size
            within `max_drop`, the file is float32, with a warning that says why.
        options: with `int8`, any of `max_drop`, `runtime`, `cpu`, `threads`, `outputs`, `samples`
            and `seed`, as for `accelerate`.

    Returns:
        With `int8`, the file's measured speed, quality and size beside those of float32.

    >>> import os, tempfile, torch, densenas
    >>> out = os.path.join(tempfile.mkdtemp(), "model.onnx")
    >>> densenas.export(torch.nn.Conv2d(3, 3, 3), torch.rand(1, 3, 16, 16), out)
    >>> os.path.getsize(out) > 0
    True
    """
    checked = AccelerationOptions(**options)
    if isinstance(int8, bool):
        raise DenseNASError("int8 needs data to calibrate on. Give int8=task, or int8=batches.")
    if checked.time_limit:
        raise DenseNASError("time_limit goes with accelerate.")
    if int8 is None and options:
        raise DenseNASError(f"{', '.join(options)} goes with int8=task or int8=batches.")
    if int8 is not None and half:
        raise DenseNASError("A file is either half or int8. Choose one.")
    require_onnx()
    if int8 is None:
        write_graph(_float_graph(model, example_input, half, free_batch), Path(out))
        return None
    from densenas.accelerating.accelerator import Accelerator

    with repeatable(checked.seed, torch.device("cpu")):
        search = Accelerator(model, int8, example_input, checked, callbacks)
        search.quantise()
    write_graph(search.graph, Path(out))
    result = search.result(Path(out))
    if result.precision != "int8":
        warnings.warn(" ".join(result.notes), stacklevel=2)
    return result


def _float_graph(model: nn.Module, example: Any, half: bool, free_batch: bool) -> bytes:
    from densenas.deploy.half_precision import in_half_precision
    from densenas.deploy.rewrites.structure import with_less_work

    flat = flattened(model, example)
    graph = onnx_graph(flat, free_batch)
    return in_half_precision(graph, flat) if half else with_less_work(graph, as_feed(flat.inputs))
