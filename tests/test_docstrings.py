"""Every public name has an example in its docstring, and the example gives what it shows."""

import doctest
import inspect
from importlib.util import find_spec
from operator import attrgetter

import pytest

import fmdscale as fs

NEEDS_TORCH = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
NAMES = [*fs.__all__, *(f"plots.{name}" for name in fs.plots.__all__)]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[NEEDS_TORCH] * (name == "train")) for name in NAMES])
def test_a_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    """Each starts with no imports and in an empty folder, as it would for a reader who pastes it."""
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(attrgetter(name)(fs)), {}, name, None, 0)
    assert any(f"fs.{name}" in example.source or name in example.want for example in test.examples)
    failures = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=failures.append)
    assert not failures, "".join(failures)
