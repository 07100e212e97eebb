from pathlib import Path

import grimp
import networkx as nx
from importlinter.cli import lint_imports


def test_packages_import_one_way():
    contracts = Path(__file__).parents[1] / "pyproject.toml"
    assert lint_imports(config_filename=str(contracts), no_cache=True) == 0


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("densenas", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(imports) > 100
    assert list(nx.simple_cycles(nx.DiGraph(imports), length_bound=12)) == []
