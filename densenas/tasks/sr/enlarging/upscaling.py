"""Upscaling a picture file, or a folder of them."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pyvips
from torch import nn

from densenas.errors import DenseNASError, is_out_of_memory
from densenas.files import remove_abandoned
from densenas.graph.running import devices_of
from densenas.tasks.sr.bicubic import Bicubic
from densenas.tasks.sr.data.cache import Progress
from densenas.tasks.sr.enlarging.provenance import claimed, disown
from densenas.tasks.sr.enlarging.tiling import Enlarger
from densenas.tasks.sr.formats.listing import SUFFIXES, find_images
from densenas.tasks.sr.formats.reading import DecodedImage, read_picture
from densenas.tasks.sr.formats.writing import WRITABLE, PictureWriter, check_writable

ModelFor = Callable[[Path], nn.Module]
"""Gives the model for an input file: the same object whenever it is the same model."""


@dataclass(frozen=True)
class Upscaled:
    written: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    """Outputs that this model had made already from the same inputs."""
    failed: dict[Path, str] = field(default_factory=dict)
    """Inputs that could not be upscaled, each with a message that names it."""
    notes: list[str] = field(default_factory=list)
    """What else the user should be told."""


@dataclass(frozen=True)
class _File:
    source: Path
    target: Path
    enlarge: Enlarger


def upscale_path(
    model: nn.Module | ModelFor,
    scale: int,
    source: Path,
    out: Path,
    *,
    progress: Progress | None = None,
) -> Upscaled:
    """Upscales a file, or a folder with its subfolders. Nothing that exists is overwritten.

    `progress` counts the tiles of a file, or the files of a folder.
    """
    source, out = Path(source), Path(out)
    if not source.exists():
        raise DenseNASError(f"{source} does not exist. Give a picture or a folder of pictures.")
    model_for: ModelFor = (lambda _: model) if isinstance(model, nn.Module) else model
    if source.is_dir():
        return _upscale_folder(model_for, scale, source, out, progress)
    target = out / _writable(Path(source.name)) if out.is_dir() or not out.suffix else out
    if os.path.lexists(target):
        raise _taken(target)
    file = _File(source, target, Enlarger(model_for(source), scale, frozen=True))
    with _explained(file), closing(_begun(file, read_picture(source), progress)) as encoder:
        remove_abandoned(target.parent)
        encoder.finish()
    return Upscaled(written=[target])


def _upscale_folder(
    model_for: ModelFor, scale: int, folder: Path, out: Path, progress: Progress | None
) -> Upscaled:
    if out.resolve() == folder.resolve():
        raise DenseNASError(f"{out} is the input folder. Give another folder as --out.")
    if not out.is_dir() and (out.exists() or out.suffix.lower() in SUFFIXES):
        raise DenseNASError(f"{out} is not a folder, and {folder} is. Give a folder as --out.")
    sources, notes = find_images(folder, without=out)
    if not sources:
        problem = f"{folder} holds no images. Give a picture or a folder of pictures."
        raise DenseNASError(" ".join([problem, *notes]))
    result = Upscaled(notes=notes)
    plan: dict[Path, tuple[Path, nn.Module]] = {}
    for source in sources:
        name = _writable(source.relative_to(folder))
        if folder / name != source and os.path.lexists(folder / name):
            clash = f"{source} and {name} would both become {out / name}. Rename one."
            result.failed[source] = clash
        else:
            plan[name] = source, model_for(source)
    enlarger_of = cache(partial(Enlarger, scale=scale, frozen=True))
    files = {name: _File(source, out / name, enlarger_of(m)) for name, (source, m) in plan.items()}

    def count() -> None:
        if progress:
            progress(sum(map(len, (result.written, result.skipped, result.failed))), len(sources))

    _make_folder(out)
    with claimed(out, plan, scale) as done:
        for parent in {(out / name).parent for name in plan}:
            remove_abandoned(parent)
        result.skipped.extend(out / name for name in plan if name in done)
        if result.skipped or result.failed:
            count()
        _upscale_files([file for name, file in files.items() if name not in done], result, count)
        if failed := [name for name, file in files.items() if file.source in result.failed]:
            disown(out, failed)
    return result


def _upscale_files(files: list[_File], result: Upscaled, count: Callable[[], None]) -> None:
    """While the network works on one file, the next is decoded and the last is encoded."""

    @contextmanager
    def failure_recorded(file: _File) -> Iterator[None]:
        try:
            with _explained(file):
                yield
        except DenseNASError as error:
            result.failed[file.source] = str(error)

    def finish(file: _File, encoder: PictureWriter | None) -> None:
        if encoder:
            with closing(encoder), failure_recorded(file):
                encoder.finish()
                result.written.append(file.target)
        count()

    if not files:
        return
    with ThreadPoolExecutor(1) as reader, ExitStack() as unfinished:
        coming, last = reader.submit(read_picture, files[0].source), None
        for file, following in zip_longest(files, files[1:]):
            picture, encoder = coming, None
            if following:
                coming = reader.submit(read_picture, following.source)
            with unfinished.pop_all():
                with failure_recorded(file):
                    encoder = unfinished.enter_context(closing(_begun(file, picture.result())))
                if last:
                    finish(*last)
            last = file, encoder
        finish(file, encoder)


def _begun(file: _File, picture: DecodedImage, progress: Progress | None = None) -> PictureWriter:
    """An encoder that has been given every row."""
    check_writable(picture, file.enlarge.scale, file.target)
    _make_folder(file.target.parent)
    with ExitStack() as on_failure:
        encoder = PictureWriter(picture, file.enlarge.scale, file.target)
        on_failure.callback(encoder.close)
        for band in _bands(picture, file.enlarge, progress):
            encoder.add(band)
        on_failure.pop_all()
    return encoder


def _bands(
    picture: DecodedImage, enlarge: Enlarger, progress: Progress | None
) -> Iterator[np.ndarray]:
    scale, bits = enlarge.scale, 8 * picture.pixels.itemsize
    if isinstance(enlarge.model, Bicubic):
        enlarge = Enlarger(Bicubic(scale, bits), scale)
    colour = _bled(picture) if picture.has_alpha else picture.colour
    if _is_grey_as_rgb(colour):  # A network may tint it, as where it is dithered.
        grey = enlarge.bands(colour[..., :1], progress)
        bands: Iterator[np.ndarray] = (band.repeat(3, 2) for band in grey)
    else:
        bands = enlarge.bands(colour, progress)
    if not picture.has_extra_band:
        yield from bands
        return
    # Unlike a network, bicubic leaves what is opaque exactly opaque.
    extra = Enlarger(Bicubic(scale, bits), scale)(picture.pixels[..., -1:])
    for band in bands:
        yield np.dstack([band, extra[: len(band)]])
        extra = extra[len(band) :]


def _is_grey_as_rgb(colour: np.ndarray) -> bool:
    return colour.shape[2] == 3 and all((row == row[:, :1]).all() for row in colour)


def _bled(picture: DecodedImage) -> np.ndarray:
    """Transparent pixels take the nearest visible colour, or their own would show as a fringe."""
    hidden = picture.pixels[..., -1] == 0
    if hidden.all() or not hidden.any():
        return picture.colour
    from scipy import ndimage

    nearest = ndimage.distance_transform_edt(hidden, return_distances=False, return_indices=True)
    return picture.colour[tuple(nearest)]


@contextmanager
def _explained(file: _File) -> Iterator[None]:
    try:
        yield
    except FileExistsError:  # Something else has made it meanwhile.
        raise _taken(file.target) from None
    except (pyvips.Error, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else " ".join(str(error).split())
        raise DenseNASError(f"{file.target} cannot be written: {cause}.") from error
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        on_gpu = any(device.type != "cpu" for device in devices_of(file.enlarge.model))
        advice = "Free the GPU, or add --device cpu" if on_gpu else "Cut it into parts"
        raise DenseNASError(f"{file.source} is too large for the memory. {advice}.") from error


def _taken(target: Path) -> DenseNASError:
    return DenseNASError(f"{target} exists already. Remove it, or give another --out.")


def _writable(name: Path) -> Path:
    """Keeping the whole name keeps a.png and a.gif apart."""
    return name if name.suffix.lower() in WRITABLE else name.with_name(f"{name.name}.png")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DenseNASError(
            f"The folder {folder} cannot be made: {error.strerror}. Give another --out."
        ) from error
