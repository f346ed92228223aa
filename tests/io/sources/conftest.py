import numpy as np
import pytest

from fmdscale.errors import InputError
from fmdscale.io.opening import open_groups
from fmdscale.io.sources.discovery import discover
from fmdscale.io.storage.location import Location


@pytest.fixture
def pixels():
    """Random pixels of a shape, different at each call."""
    generator = np.random.default_rng(0)
    return lambda *shape, dtype="u2": generator.integers(1, 120 if dtype[-1] == "1" else 4000, shape).astype(dtype)


@pytest.fixture
def opened():
    """A source's one dataset, with its stored values, and without the dimensions of length one."""

    def open_(source, masked=False, **options):
        (dataset,) = open_groups(source, masked=masked, **options).values()
        return dataset.squeeze([dim for dim, size in dataset.sizes.items() if size == 1 and dim not in "yx"])

    return open_


@pytest.fixture
def remarks():
    return lambda source, **options: "\n".join(discover(Location.of(source), **options).skipped)


@pytest.fixture
def refusal():
    """The message with which opening a source fails."""

    def message(source, **options):
        with pytest.raises(InputError) as caught:
            open_groups(source, **options)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return message
