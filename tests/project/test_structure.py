"""The shape of the source: imports form no cycle, and a class's name is enough to find it."""

import ast
import functools
import graphlib
from collections import defaultdict
from pathlib import Path

import parigrad as pg

ROOT = Path(pg.__file__).parent


@functools.cache
def sources():
    """By the module's name. A package has the name of its folder."""
    names = {path: ".".join(path.relative_to(ROOT.parent).with_suffix("").parts) for path in ROOT.rglob("*.py")}
    return {name.removesuffix(".__init__"): ast.parse(path.read_bytes()) for path, name in sorted(names.items())}


def named_in(node, module):
    """The modules that a statement or call may name, and for `from a import b`, the name `a.b`."""
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(source, names, level):
            assert level == 0, f"{module} has a relative import"
            return [f"{source}.{alias.name}" for alias in names]
        case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(name)]):
            return [name]
        case ast.Call(ast.Name("lazy_attributes"), [_, ast.Dict(keys)]):
            return [f"{module}.{key.value}" for key in keys]
    return []


def import_graph(trees):
    """With the imports inside functions and under `TYPE_CHECKING`, which hide a cycle and do not remove it."""
    graph = {}
    for module, tree in trees.items():
        names = (name for node in ast.walk(tree) for name in named_in(node, module))
        graph[module] = {name if name in trees else name.rpartition(".")[0] for name in names} & trees.keys() - {module}
    return graph


def cycles_in(graph):
    """Each is cut once it is found, so that one does not hide the others."""
    found = []
    while True:
        try:
            graphlib.TopologicalSorter({module: sorted(used) for module, used in graph.items()}).prepare()
            return found
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            found.append(" -> ".join(cycle))
            graph = graph | {cycle[0]: graph[cycle[0]] - {cycle[1]}}


def test_no_module_imports_one_that_imports_it_back():
    cycles = cycles_in(import_graph(sources()))
    assert not cycles, "\n".join(cycles)


def test_a_cycle_is_found_however_its_imports_are_written():
    texts = {
        "p": "__getattr__ = lazy_attributes(__name__, {'a': 'f'})",
        "p.a": "def f():\n    from p import b",
        "p.b": "if TYPE_CHECKING:\n    from p.c import C",
        "p.c": "import p.d",
        "p.d": "importlib.import_module('p.e')",
        "p.e": "import os\nfrom p import f",
    }
    (cycle,) = cycles_in(import_graph({name: ast.parse(text) for name, text in texts.items()}))
    assert set(cycle.split(" -> ")) == set(texts)


def test_no_two_classes_share_a_name():
    """A leading underscore does not make a name another one."""
    places = defaultdict(list)
    for module, tree in sources().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(module)
    shared = [f"{name}: {', '.join(modules)}" for name, modules in places.items() if len(modules) > 1]
    assert not shared, "\n".join(shared)


def test_array_declares_to_type_checkers_the_methods_that_it_is_given():
    (array,) = (x for x in sources()["parigrad.arrays.array"].body if getattr(x, "name", "") == "Array")
    (block,) = (x.body for x in array.body if isinstance(x, ast.If))
    declared = {x.name for x in block if isinstance(x, ast.FunctionDef)}
    declared |= {name.id for x in block if isinstance(x, ast.Assign) for name in x.targets}
    functions = {name: getattr(member, "fget", member) for name, member in vars(pg.Array).items()}
    assert declared == {name for name, f in functions.items() if getattr(f, "__module__", "").endswith(".methods")}
