"""No modules import each other, and no package reaches into another. `lint-imports` checks the order of packages."""

import ast
import graphlib
from collections import defaultdict

from paths import ROOT

TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for folder in ("ktiree", "build_tools")
    for path in (ROOT / folder).rglob("*.py")
}


def nodes(module, kind):
    return [node for node in ast.walk(TREES[module]) if isinstance(node, kind)]


def package_of(module):
    return ".".join(module.split(".")[:2]) if module.startswith("ktiree") else "build_tools"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_there_is_no_import_circle():
    """Imports within functions and for type checking count too."""
    imports = defaultdict(set)
    for module in TREES:
        for node in nodes(module, ast.ImportFrom):
            named = (f"{node.module}.{alias.name}" for alias in node.names)
            imports[module] |= {name if name in TREES else node.module for name in named}
        imports[module] |= {alias.name for node in nodes(module, ast.Import) for alias in node.names}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("ktiree.engine.loop") < order.index("ktiree.engine.model")


def test_private_names_stay_in_their_package():
    defined = defaultdict(set)
    for module in TREES:
        own = {node.name for node in nodes(module, ast.FunctionDef | ast.ClassDef)}
        own |= {node.attr for node in nodes(module, ast.Attribute) if isinstance(node.ctx, ast.Store)}
        own |= {node.id for node in nodes(module, ast.Name) if isinstance(node.ctx, ast.Store)}
        defined[package_of(module)] |= set(filter(is_private, own))
    anywhere = set().union(*defined.values())
    reaches = []
    for module in TREES:
        used = {node.attr for node in nodes(module, ast.Attribute)}
        used |= {alias.name for node in nodes(module, ast.ImportFrom) for alias in node.names}
        reaches += [(module, name) for name in used & anywhere - defined[package_of(module)]]
    assert "_parts" in anywhere
    assert reaches == []
