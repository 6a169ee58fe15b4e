import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(p.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_code_block_runs(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": __name__}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), scope)


def test_the_core_imports_no_extra_and_sets_no_option():
    script = """
import os, sys, jax, optax
before = dict(jax.config.values), dict(os.environ), set(sys.modules)
import ofwjax
for name in ofwjax.__all__:
    getattr(ofwjax, name)
assert (dict(jax.config.values), dict(os.environ)) == before[:2]
added = {name.split(".")[0] for name in set(sys.modules) - before[2]} - sys.stdlib_module_names
assert added <= {"ofwjax", "jax", "numpy", "chex", "toolz"}, added
"""
    subprocess.run([sys.executable, "-c", script], check=True)
