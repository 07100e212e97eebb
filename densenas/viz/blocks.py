"""Groups a genotype's junctions into blocks, by their names alone."""

from collections import Counter
from collections.abc import Iterable

from densenas.errors import DenseNASError, suggestion
from densenas.graph import paths
from densenas.space.genotype import Genotype


def group_junctions(genotype: Genotype) -> dict[str, list[str]]:
    """The junctions of each block, by the path of its module, in the order in which blocks end."""
    held = Counter(module for name in genotype.junctions for module in enclosing(name))
    layers = _layers_of_branches(genotype, held)
    homes = {
        name: next((m for m in enclosing(name) if held[m] > 1 and m not in layers), parent(name))
        for name in genotype.junctions
    }
    modules = set(homes.values())
    blocks: dict[str, list[str]] = {}
    for name, sources in genotype.junctions.items():
        read = _read_block(sources, modules)
        home = read if read and homes[name] in enclosing(read) else homes[name]
        home = _own_block(name, sources, held) or home
        blocks[home] = [*blocks.pop(home, []), name]
    return blocks


def title(module: str) -> str:
    """Junctions that share no module but the model itself are the block `network`."""
    return module or "network"


def find_block(wanted: str | int, modules: Iterable[str]) -> str:
    """The module of the block with this name, this number from 1, or this end of its name."""
    wanted, named = str(wanted), {title(module): module for module in modules}
    if wanted in named:
        return named[wanted]
    if wanted.isdecimal():
        numbered = {str(number): module for number, module in enumerate(named.values(), 1)}
        if wanted not in numbered:
            raise DenseNASError(
                f"There is no block {wanted}. Give a number from 1 to {len(named)}, "
                f"or a name such as '{next(iter(named))}'."
            )
        return numbered[wanted]
    matches = [name for name in named if name.endswith(f".{wanted}")]
    if len(matches) > 1:
        raise DenseNASError(f"'{wanted}' fits several blocks. {suggestion('', matches)}")
    if not matches:
        raise DenseNASError(f"There is no block '{wanted}'. {suggestion(wanted, named)}")
    return named[matches[0]]


def names_within(module: str | int, names: Iterable[str]) -> list[str]:
    """The layers that are the module at this path, or lie in it."""
    homes = {name: paths.ancestors(name) for name in names}
    if found := [name for name, around in homes.items() if str(module) in around]:
        return found
    known = dict.fromkeys(path for around in homes.values() for path in around if path)
    raise DenseNASError(f"There is no module '{module}'. {suggestion(str(module), known)}")


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def sibling(source: str, module: str) -> str:
    """The path of a source that is named from inside `module`."""
    return f"{module}.{source}" if module else source


def enclosing(path: str) -> list[str]:
    """The modules around `path`, from the innermost to the model itself, whose path is empty."""
    return paths.ancestors(path)[-2::-1]


def relative(path: str, module: str) -> str:
    """`path` without the modules that it has in common with `module`, but with no bare index."""
    common = (module, *enclosing(module))
    endings = [path.removeprefix(f"{outer}.") for outer in enclosing(path) if outer in common]
    return next((ending for ending in endings if not ending.split(".")[0].isdecimal()), path)


def _layers_of_branches(genotype: Genotype, held: Counter[str]) -> set[str]:
    """Modules whose junctions lie side by side over the same sources, as a value and a gate do."""
    branches = Counter(
        (parent(name), tuple(sources))
        for name, sources in genotype.junctions.items()
        if not name.rpartition(".")[2].isdecimal()
    )
    return {
        module
        for (module, _), count in branches.items()
        if 1 < count == held[module] < held[parent(module)]
    }


def _read_block(sources: Iterable[str], modules: set[str]) -> str | None:
    """The block that most of `sources` lie in: a DenseNet's transition ends the block before it."""
    homes = [next((m for m in enclosing(source) if m in modules), None) for source in sources]
    return next((home for home in homes if homes.count(home) > len(homes) / 2), None)


def _own_block(junction: str, sources: Iterable[str], held: Counter[str]) -> str | None:
    """The module with no other junction that holds most of its sources, as RFDN's blocks do."""
    exclusive = [module for module in enclosing(junction) if module and held[module] == 1]
    inside = [set(enclosing(source)) for source in sources]
    most = max(1, len(inside) / 2)
    return next((m for m in exclusive if sum(m in around for around in inside) > most), None)
