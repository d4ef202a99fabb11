"""Checks the rules of the package layout that import-linter's contracts cannot state."""

import graphlib
import tomllib
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]["wheel"]["packages"]


def test_the_wheels_packages_are_the_projects_own_and_the_six_services():
    others = {name for name in PACKAGES if not name.startswith("daybreak")}
    assert others == {"gateway", "vision_svc", "prefill_svc", "decode_svc", "kvstore", "quant"}


def test_there_are_no_import_cycles():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(imports) > 300
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


def test_only_tests_import_from_tests():
    graph = grimp.build_graph("benchmarks", "testkit", include_external_packages=True, cache_dir=None)
    assert "tests" not in graph.modules
    assert not [path.name for path in (ROOT / "scripts").glob("*.py") if "from tests" in path.read_text()]
