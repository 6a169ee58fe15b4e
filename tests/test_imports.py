import ast
import graphlib
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "ofwjax"
LAYERS = [
    "_archive _checks _compile _context _lazy _output _scan _sharding _tree _xla",
    "linalg",
    "structured",
    "sets",
    "corrective lmo",
    "methods",
    "estimators layers metrics",
    "runners",
    "offline regret",
    "background completion",
    "commands comparison plots",
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names.split()}


def imports():
    """For each module below the top level, as a tuple of names, the modules that it imports."""
    paths = {
        path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")
    }
    paths = {name[:-1] if name[-1] == "__init__" else name: path for name, path in paths.items()}

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ofwjax"):
                parent = tuple(node.module.split(".")[1:])
                for alias in node.names:
                    yield (*parent, alias.name) if (*parent, alias.name) in paths else parent

    return {name: set(imported(path)) for name, path in paths.items() if name}


def test_imports_run_one_way():
    graph = imports()
    assert ("methods", "segment") in graph["methods", "kernel"]
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    for module, targets in graph.items():
        assert all(HEIGHTS[target[0]] <= HEIGHTS[module[0]] for target in targets), module


def test_the_core_imports_no_extra_and_sets_no_option():
    script = """
import os, sys, jax, optax
before = dict(jax.config.values), dict(os.environ), set(sys.modules)
import ofwjax
for package in ofwjax, ofwjax.methods:
    for name in package.__all__:
        getattr(package, name)
assert (dict(jax.config.values), dict(os.environ)) == before[:2]
added = {name.split(".")[0] for name in set(sys.modules) - before[2]} - sys.stdlib_module_names
assert added <= {"ofwjax", "jax", "numpy"}, added
ofwjax.run(optax.sgd(0.1), jax.numpy.vdot, jax.numpy.ones(2), jax.numpy.ones((3, 2)))
assert not {"scipy.sparse", "jax.experimental.sparse"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_first_jitted_run_of_a_process_compiles_once():
    """A module of JAX that is first imported during a trace can change the key of its caches."""
    script = """
import jax, jax.numpy as jnp, ofwjax
opt, x, stream = ofwjax.ofw(ofwjax.sets.L2Ball(), 0.1), jnp.zeros(2), jnp.ones((3, 2))
play, events = jax.jit(lambda stream: ofwjax.run(opt, jnp.vdot, x, stream).losses), []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
play(stream), play(stream)
assert sum(name.endswith("backend_compile_duration") for name in events) == 1, events
"""
    subprocess.run([sys.executable, "-c", script], check=True)
