"""A derived network in one `.safetensors` file, and the names by which one is found."""

import filecmp
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

from pydantic import ConfigDict, Field, model_validator
from torch import Tensor, nn

from densenas import __version__, models
from densenas.errors import DenseNASError, ForeignFile
from densenas.graph.nested import tree_map_only
from densenas.runs import folder, user_code
from densenas.runs.configuration.overrides import from_file
from densenas.runs.configuration.tasks import plugin_class
from densenas.runs.model_files import community, weights
from densenas.runs.model_files.blueprint import Blueprint
from densenas.runs.session import Session
from densenas.settings import SettingError, Settings
from densenas.space.derived import Step, mark
from densenas.space.genotype import Genotype, GenotypeError
from densenas.space.origin import mark_origin
from densenas.tasks.value_range import UNIT, InRange
from densenas.training.tensor_files import read_tensors, write_tensors

_SOMEWHERE = "<folder>/"
"""Stands for the folder of a file that an option of the space names by an absolute path."""
_INNER_FOLDER = re.compile(
    r"""(?: (?<=file://) | (?<=file:)(?!//) | (?<=[=,;|\s"'(\[]) )  # what a path may follow
        (?: /?[A-Za-z]:[\\/] | / )                                 # its root
        (?: [^\s=,;|"'\\/] [^=,;|"'\\/]* (?<!\s) [\\/] )+          # its folders""",
    re.VERBOSE,
)
_INNER_FILE = re.compile(rf"""{_SOMEWHERE}[^\s,;|"')\]]*""")


class _Metadata(Settings):
    model_config = ConfigDict(extra="ignore")

    blueprint: Blueprint | None
    """None for a class that densenas cannot build."""
    genotype: dict[str, Any]
    trained_on: list[str]
    steps: list[tuple[str, dict[str, Any]]] = Field(default=[])
    """Where parts were shrunk by themselves: the path and the genotype of each step."""
    wider_buffers: dict[str, weights.UnsavedBuffer] = Field(default={})
    version: str = __version__

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, values: Any) -> Any:
        """That had the junctions' states as the genotype, and their shares beside it."""
        if "shares" in values:
            values["genotype"] = {"junctions": values.get("genotype"), "shares": values["shares"]}
        return values


@dataclass(frozen=True)
class ModelFile:
    network: nn.Module
    genotype: Genotype
    blueprint: Blueprint
    trained_on: Collection[str] = ()
    """Hashes of the training samples, so that a score on one of them can say so."""
    has_parts: bool = False
    """Whether more was done to it than `genotype` says, to parts by themselves."""

    def save(self, path: Path) -> None:
        write_model(path, self.network, self.genotype, self.blueprint, self.trained_on)

    @classmethod
    def open(cls, path: Path, space: str | None = None) -> "ModelFile":
        """As the commands need it. One that records no task is tried as the default task's."""
        model = cls.load(path, space)
        if model.has_parts:
            raise DenseNASError(f"Parts of {path} were shrunk apart. Use densenas.load in Python.")
        if model.blueprint.inputs:
            return model
        if (plugin := plugin_class().suited_to(model.network)) is None:
            raise DenseNASError(
                f"{path} does not say what its network takes, and that is not a picture to "
                "enlarge. Use densenas.load in Python."
            )
        shape, (value_range, _) = plugin.space_options(), plugin.value_range(model.network, None)
        options = {key: value for key, value in model.blueprint.options.items() if key not in shape}
        blueprint = model.blueprint.but(options=options, task_options=shape)
        model = replace(model, blueprint=blueprint.taking(*plugin.examples() or ()))
        if value_range == UNIT:
            return model
        network, blueprint = InRange(model.network, *value_range), model.blueprint
        genotype = _inside("network", model.genotype)
        return cls(mark(network, genotype), genotype, blueprint.but(value_range=value_range))

    @classmethod
    def load(cls, path: Path, space: str | None = None) -> "ModelFile":
        """`space` is needed where that is the user's code."""
        try:
            metadata, state = read_model(path)
        except ForeignFile as error:
            if not community.is_installed():
                hint = f"For a community upscaler: {community.INSTALL}"
                raise DenseNASError(f"{error} {hint}") from None
            if (found := community.recognised(weights.read_state(path))) is None:
                raise DenseNASError(f"{error} spandrel does not know it either.") from None
            model = cls(found[0], Genotype({}), Blueprint(space=community.SPACE, options=found[1]))
        else:
            blueprint = _located(metadata.blueprint, space, path)
            if blueprint.data_settings is None:
                blueprint = blueprint.but(data_settings=_data_settings_of(path))
            blueprint = blueprint.but(options=_with_folders(blueprint.options, path))
            try:
                genotype = Genotype.from_dict(metadata.genotype)
                start = blueprint.start_of(genotype)
            except (SettingError, GenotypeError) as error:
                raise DenseNASError(f"{path} describes no valid network: {error}") from None
            network = _rebuilt(start, metadata, state, path)
            model = cls(network, genotype, blueprint, metadata.trained_on, bool(metadata.steps))
        mark_origin(model.network, (model.blueprint, model.trained_on))
        return model

    @staticmethod
    def into(path: Path, original: nn.Module) -> nn.Module:
        """The file's network, made from a copy of `original` and not by its blueprint."""
        metadata, state = read_model(path)
        genotype, blueprint = Genotype.from_dict(metadata.genotype), metadata.blueprint
        if blueprint and blueprint.value_range:
            original = InRange(original, *blueprint.value_range)
        if genotype.needs_supernet and blueprint and blueprint.inputs:
            original = blueprint.relaxed(original)
        return _rebuilt(original, metadata, state, path)


def write_model(
    path: Path,
    network: nn.Module,
    genotype: Genotype,
    blueprint: Blueprint | None,
    trained_on: Collection[str],
    steps: Collection[Step] = (),
) -> None:
    plain = weights.without_wrappers(network)
    has_parts = any(plain(place) for place, _ in steps)
    if blueprint is not None:
        space, options = user_code.label(blueprint.space), _without_folders(blueprint.options)
        blueprint = blueprint.but(space=space, options=options)
    metadata = _Metadata(
        blueprint=blueprint,
        genotype=genotype.to_dict(),
        trained_on=sorted(trained_on),
        steps=[(plain(place), step.to_dict()) for place, step in steps if has_parts],
        wider_buffers=weights.wider_buffers(network),
    )
    state = {plain(name): x for name, x in network.state_dict().items()}
    write_tensors(path, "model", metadata.model_dump(mode="json"), state)


def read_model(path: Path) -> tuple[_Metadata, dict[str, Tensor]]:
    """With no need of the space's code."""
    if not path.is_file():
        raise DenseNASError(f"There is no model file or run folder at {path}.")
    if path.suffix == ".json":
        raise DenseNASError(f"{path} holds no weights. Give a run folder or a .safetensors file.")
    content, state = read_tensors(path, "model")
    try:
        return _Metadata(**content), state
    except SettingError as error:
        raise DenseNASError(f"{path} describes no valid network: {error}") from None


def is_shipped(name: str) -> bool:
    """The user's own run or model of that name comes first. Any other folder or file does not."""
    if name not in models.NAMES or not Path(name).is_file():
        return name in models.NAMES and not folder.is_run(Path(name))
    with Path(name).open("rb") as file:
        return b'"densenas"' not in file.read(64)


def model_path(name: str, also: tuple[str, ...] = ()) -> Path:
    """The file that `name` stands for. `also` are other names that the caller would take."""
    path = models.file_of(name) if is_shipped(name) else Path(name)
    if not path.exists():
        near = get_close_matches(path.stem.lower().replace("×", "x"), [*models.NAMES, *also], n=1)
        shipped = f" The shipped models are {', '.join(models.NAMES)}."
        hint = "" if len(path.parts) > 1 else f" Did you mean '{near[0]}'?" if near else shipped
        raise DenseNASError(f"There is no model file or run folder at {path}.{hint}")
    return folder.current_model(path) if path.is_dir() else path


def model_name(model: str | None, run: Path | None, session: Session) -> str:
    """`--model`, `--run`, or else the newest run."""
    if model is None:
        return str(folder.named_or_newest(run, session, "--run, or a --model such as x2"))
    if run is not None:
        raise DenseNASError("Give --model or --run, not both.")
    if model in models.NAMES and not is_shipped(model):
        session.note(f"Using your own ./{model}. The shipped {model} is {models.file_of(model)}.")
    return model


def _rebuilt(start: nn.Module, metadata: _Metadata, state: dict[str, Tensor], path: Path) -> Any:
    steps = metadata.steps or [("", metadata.genotype)]
    network = weights.after_steps(start, [(at, Genotype.from_dict(s)) for at, s in steps], path)
    weights.restore(network.eval(), state, metadata.wider_buffers, path)
    return network


def _data_settings_of(path: Path) -> dict[str, Any]:
    """For a file that does not hold them: a shipped model's, or those of the run that it is in."""
    for name in models.NAMES:
        if filecmp.cmp(path, models.file_of(name), shallow=False):
            recipe = from_file(models.config_of(name))
            return {key: recipe[key].value for key in ("data.jpeg", "data.chroma") if key in recipe}
    run = path.absolute().parent.parent
    return plugin_class().inherited(folder.stored(run) if folder.is_run(run) else {})


def _inside(child: str, genotype: Genotype) -> Genotype:
    """For a module that holds the genotype's own as `child`."""

    def moved(rows: dict[str, Any]) -> dict[str, Any]:
        return {f"{child}.{path}".rstrip("."): row for path, row in rows.items()}

    base = genotype.base and _inside(child, genotype.base)
    junctions, shares = moved(genotype.junctions), moved(genotype.shares)
    return Genotype(junctions, shares, None, moved(genotype.changes), base)


def _located(blueprint: Blueprint | None, space: str | None, path: Path) -> Blueprint:
    if blueprint is None and space is None:
        raise DenseNASError(
            f"{path} is of a class that densenas cannot build. Add --space file.py:Net, or in "
            "Python, into=Net()."
        )
    if blueprint is None:
        return Blueprint(space=str(space), options={})
    if space is None and user_code.is_code(blueprint.space):
        raise user_code.must_repeat("--space", blueprint.space)
    if space is not None and user_code.label(space) == blueprint.space:
        return blueprint.but(space=space)
    if space is not None and (user_code.is_code(blueprint.space) or not user_code.is_code(space)):
        raise DenseNASError(f"{path} was made with the space {blueprint.space}, not {space}.")
    return blueprint


def _without_folders(options: Any) -> Any:
    def hide(value: str | PurePath) -> str | PurePath:
        path = PureWindowsPath(value)  # which also reads POSIX paths
        if path.root and path.name:
            return f"{_SOMEWHERE}{path.name}"
        return _INNER_FOLDER.sub(_SOMEWHERE, value) if isinstance(value, str) else value

    return tree_map_only((str, PurePath), hide, options)


def _with_folders(options: dict[str, Any], model: Path) -> dict[str, Any]:
    """A model's run knows where its files are. Elsewhere they must lie beside it, or here."""

    def find(value: str) -> str:
        if not value.startswith(_SOMEWHERE):
            return _INNER_FILE.sub(lambda inner: find(inner[0]), value)
        name = PureWindowsPath(value).name
        places = [place / name for place in (model.absolute().parent, Path.cwd())]
        return str(next(filter(Path.exists, places), name))

    run = model.absolute().parent.parent
    settings = folder.stored(run) if _SOMEWHERE in str(options) and folder.is_run(run) else {}
    known = {key: settings.get(f"space.{key}") for key in options}
    return {
        key: known[key]
        if _without_folders(known[key]) == value
        else tree_map_only(str, find, value)
        for key, value in options.items()
    }
