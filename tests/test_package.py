"""The package as a whole: its layers, what it imports, and where it can be installed."""

import ast
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import fmdscale as fs

PACKAGE = Path(fs.__file__).parent
LAYERS = [
    "errors",
    "messages",
    "progress",
    "schema",
    "grids",
    "kernels",
    "runtime",
    "nets",
    "cluster",
    "lineage",
    "io",
    "datasets",
    "learned",
    "ops",
    "saving",
    "training",
    "studies",
    "plots",
    "viewer",
    "cli",
    "__main__",
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_those_below_it():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for top, _, rest in (name.partition(".") for name in imports_of(path)):
            other = rest.partition(".")[0]
            upward = top == "fmdscale" and other in LAYERS and LAYERS.index(other) > LAYERS.index(layer)
            labelled = layer in ("kernels", "runtime", "nets") and top in (
                "xarray",
                "dask",
                "distributed",
                "zarr",
                "fsspec",
            )
            if upward or labelled or (top == "torch" and layer != "nets") or top in ("bm3d", "vapoursynth"):
                wrong.append(f"{path.relative_to(PACKAGE)} imports {top}.{rest}")
    assert wrong == []


def test_one_module_alone_imports_the_internals_of_dask():
    internals = ("dask.blockwise", "dask.core", "dask.highlevelgraph", "dask.layers", "dask.graph_", "dask._")
    users = {path.name for path in PACKAGE.rglob("*.py") for name in imports_of(path) if name.startswith(internals)}
    assert users == {"dask_internals.py"}


def test_no_two_public_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from fmdscale.cli import main; main(['denoise', '--help']); print(*sys.modules, file=sys.stderr)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "--scheduler" in result.stdout
    assert not {"numpy", "dask", "xarray", "zarr", "numba", "torch", "pandas"} & set(result.stderr.split())


def test_every_public_name_is_in_the_reference():
    reference = (PACKAGE.parent / "docs/reference.md").read_text()
    assert [name for name in fs.__all__ if f"`{name}" not in reference] == []


def test_it_runs_where_no_cache_can_be_written(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "site/fmdscale", ignore=shutil.ignore_patterns("__pycache__", "weights"))
    # Files where the caches' folders would go stop even root, as permissions would not.
    for folder in [copy, *(path for path in copy.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"PYTHONPATH": str(copy.parent), "HOME": str(home), "XDG_CACHE_HOME": str(home)}
    script = (
        "import fmdscale, numpy; print(fmdscale.__file__, fmdscale.anscombe(numpy.full((1, 1), 0.625), (1, 0)).item())"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (result.stdout.split(), result.stderr) == ([str(copy / "__init__.py"), "2.0"], "")
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize(
    ("files", "most"),
    [
        (["fmdnet.safetensors", "fmdnet-frame.onnx", "fmdnet-context.onnx"], 5.6e6),
        (["epll.npz", "ksvd-global.npz"], 3e6),
    ],
)
def test_bundled_weights_stay_small(files, most):
    assert sum((PACKAGE / "weights" / name).stat().st_size for name in files) <= most
