"""These tests check the import rules that import-linter's contracts cannot express."""

import graphlib
import re

import grimp

from tests.support import ROOT


def test_no_modules_import_each_other_in_a_circle():
    # This graph also has the imports inside functions and under TYPE_CHECKING.
    graph = grimp.build_graph("dlctl", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    # `import dlctl` loads the public names only when they are first used.
    imports["dlctl"] = set()
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("dlctl.errors") < order.index("dlctl.cli.app")


def test_no_test_imports_a_benchmark():
    statement = re.compile(r"^\s*(from|import) benchmarks\b", re.MULTILINE)
    assert [path for path in ROOT.glob("tests/**/*.py") if statement.search(path.read_text())] == []
