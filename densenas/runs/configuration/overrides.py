"""The settings that a user gives in YAML and by flags, with where each was given."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from densenas.errors import DenseNASError


@dataclass(frozen=True)
class Given:
    value: Any
    origin: str
    is_flag: bool = False


Overrides = dict[str, Given]
"""By `key` or `group.key`."""


class _Loader(yaml.SafeLoader):
    """Reads numbers as people mean them. To YAML 1.1, 1e-4 is text, 010 is 8 and 1:30 is 90."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in rules if tag.endswith(("bool", "null", "merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_DIGITS = r"\d+(_\d+)*"
for _tag, _pattern, _type in [
    ("int", rf"[-+]?{_DIGITS}$", int),
    ("float", rf"[-+]?({_DIGITS}\.?\d*|\.\d+)([eE][-+]?\d+)?$", float),
]:
    _Loader.add_implicit_resolver(f"!{_tag}", re.compile(_pattern), list("-+.0123456789"))
    _Loader.add_constructor(f"!{_tag}", lambda _, node, kind=_type: kind(node.value))  # type: ignore[misc]


def read_yaml(path: Path) -> Any:
    """For the files that come with densenas or with a space."""
    return yaml.load(path.read_bytes(), _Loader)


def from_file(path: Path) -> Overrides:
    if not path.is_file():
        raise DenseNASError(f"There is no configuration file at {path}.")
    try:
        loader = _Loader(path.read_bytes())
        root = loader.get_single_node()
        given: Overrides = {}
        for key, node, line in _leaves(loader, root, path) if root else ():
            if key in given:
                raise DenseNASError(f"{path}, line {line}: '{key}' is given twice. Keep one.")
            given[key] = Given(loader.construct_object(node, deep=True), f"{path}, line {line}")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "a tab. Use spaces" if "'\\t'" in str(error.problem) else error.problem
        raise DenseNASError(f"{path}, line {line}: not valid YAML: {problem}.") from None
    except ValueError as error:
        raise DenseNASError(f"{path} holds a value that does not fit its tag: {error}.") from None
    except RecursionError:
        raise DenseNASError(f"{path} holds a group that contains itself.") from None
    except yaml.YAMLError:
        raise DenseNASError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    if not given:
        raise DenseNASError(f"{path} holds no settings. Add some, or leave the file out.")
    return given


def from_flags(values: Mapping[str, tuple[str, Any]], assignments: Iterable[str] = ()) -> Overrides:
    """From `{key: (flag, value)}`, where None is a flag not given, and from `--set key=value`."""
    given = {k: Given(v, flag, True) for k, (flag, v) in values.items() if v is not None}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise DenseNASError(f"--set takes key=value, as in space.blocks=4, not '{assignment}'.")
        try:
            value = yaml.load(text, _Loader)
        except yaml.YAMLError:
            value = text
        for leaf, item in flatten({key: value}).items():
            if leaf in given and given[leaf].value != item:
                raise DenseNASError(f"{given[leaf].origin} and --set both give {leaf}. Keep one.")
            given[leaf] = Given(item, "--set", True)
    return given


def group(key: str) -> str:
    return key.partition(".")[0]


def value_of(given: Overrides, key: str, default: Any = None) -> Any:
    return given[key].value if key in given else default


def overlay(earlier: Overrides, later: Overrides) -> Overrides:
    """Both, without the keys of `earlier` that cannot go with the rule in `later`."""
    preset = value_of(earlier, "preset")
    if "format" in earlier and preset and value_of(later, "preset", preset) != preset:
        raise DenseNASError(
            f"{later['preset'].origin}: preset: the file is a run's whole configuration, and "
            "leaves a preset nothing to set."
        )
    latency, displaced = ["runtime", "input_size", "target_device"], []
    if value_of(later, "derive.threshold") is not None:
        displaced += ["budget", "cost", "moves", *latency]
    if value_of(later, "derive.budget") is not None:
        displaced += ["threshold"]
    if value_of(later, "derive.cost", "latency") != "latency":
        displaced += latency
    gone = {f"derive.{key}" for key in displaced}
    return {key: given for key, given in earlier.items() if key not in gone} | later


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and "." not in key:
            flat |= {_canonical(f"{key}.{inner}"): item for inner, item in value.items()}
        else:
            flat[_canonical(key)] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key in sorted(flat, key=lambda key: "." not in key):  # a value for a whole group goes last
        group, dot, inner = key.partition(".")
        if dot:
            nested.setdefault(group, {})[inner] = flat[key]
        else:
            nested[key] = flat[key]
    return nested


def _canonical(key: str) -> str:
    return "space.name" if key == "space" else key


def _leaves(
    loader: _Loader, node: yaml.Node, path: Path, group: str = ""
) -> Iterator[tuple[str, yaml.Node, int]]:
    if not isinstance(node, yaml.MappingNode):
        raise DenseNASError(
            f"{path}, line {node.start_mark.line + 1}: expected 'key: value', with a space after "
            "the colon."
        )
    written, seen = [key for key, _ in node.value], set()
    loader.flatten_mapping(node)
    # Keys merged in with << come first, and give way to the mapping's own.
    overridden = {str(key.value) for key in written}
    for key, value in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if key not in written and name in overridden:
            continue
        if name in seen:
            raise DenseNASError(f"{path}, line {line}: '{group}{name}' is given twice. Keep one.")
        seen.add(name)
        is_mapping = isinstance(value, yaml.MappingNode)
        inner = list(_leaves(loader, value, path, f"{group}{name}.")) if is_mapping else []
        if is_mapping and not group and "." not in name:
            yield from inner
        else:
            yield _canonical(group + name), value, line
