"""Tests that the packages which are sent to hosts as source need nothing else."""

import ast
import sys

from tests.support import ROOT


def imports_at_run_time(node):
    """Yield the import statements below a node, except those that only a type checker sees."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    is_for_checker = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_checker else ast.iter_child_nodes(node):
        yield from imports_at_run_time(child)


def test_the_agent_imports_only_the_standard_library():
    imported = set()
    for path in [*ROOT.glob("dlctl/agent/**/*.py"), *ROOT.glob("dlctl/protocol/**/*.py")]:
        for node in imports_at_run_time(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif node.level == 0:
                imported.add(node.module)
    assert "socket" in imported
    assert {name.split(".")[0] for name in imported} <= sys.stdlib_module_names
