"""What the notebooks share: finding something to show in any source."""

import xarray as xr

import fmdscale as fs
from fmdscale.datasets import captures_of


def first_dataset(source: str) -> xr.Dataset:
    """A source has a dataset for each frame format. `fs.open_archive(source, group=...)` opens another."""
    return next(iter(fs.open_groups(source).values()))


def longest_stack(dataset: xr.Dataset, fov: int | None = None) -> xr.DataArray:
    """Lazy ``(capture, y, x)``: the middle plane of the stack with the most captures, of all or of one ``fov``."""
    raw = dataset["raw"]
    captures = captures_of(raw)
    captures = captures if fov is None else captures * (captures["fov"] == fov)
    stack = raw.isel(captures.argmax(...)).isel(capture=slice(int(captures.max())))
    return stack.isel(z=raw.sizes.get("z", 1) // 2, missing_dims="ignore")


def is_still(stack: xr.DataArray) -> bool:
    """Whether the mean of its captures can serve as a truth. Under heavy noise, drift may not show as motion."""
    state = fs.survey(stack).table.iloc[0]
    return bool(state["estimator"] == "stack" and not state["drift"] > 1)
