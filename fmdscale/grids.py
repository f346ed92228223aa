"""Tables over the grid of labels, at a cost that follows the stacks and not the grid.

Files laid out as ``day{i}/mouse{i}/cell{i}.tif`` fill n cells of a grid of n³. So code that visits every stack works
on *rows*: an ``(n, k)`` array of *cells*, which are positions along k dimensions, and an array with a value for each.
`cells_of`, `rows_of` and `on_grid` convert between the two, and a nearly empty grid is held as a `SparseArray`.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from fmdscale.errors import InputError

Array = NDArray[Any]

_ALWAYS_DENSE = 2**14  # values
_MOST_BLANKS_PER_VALUE = 16
_LARGEST_DENSE = 2**31
_REDUCTIONS = (np.all, np.any, np.min, np.max, np.sum)


def fill_value(dtype: Any) -> Any:
    """The value that marks a missing entry in this dtype: NaN, NaT, an empty string or 0."""
    return {"f": np.nan, "O": "", "U": "", "T": "", "M": "NaT", "m": "NaT"}.get(np.dtype(dtype).kind, 0)


def blank(shape: Sequence[int], dtype: Any) -> Array:
    """An array of fill values. Text is held as objects, so that any length fits."""
    dtype = np.dtype(object if np.dtype(dtype).kind in "UT" else dtype)
    return np.full(shape, fill_value(dtype), dtype)


def common_part(first: Array, second: Array) -> tuple[slice, ...]:
    """The index of the leading corner that two arrays of different sizes both have."""
    return tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape, strict=False))


def plain_value(value: Any) -> Any:
    """Convert an array, a numpy number or any other object to something that JSON can hold."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _is_filled(values: Array) -> Array:
    return np.asarray(values == values if values.dtype.kind in "fmM" else values != fill_value(values.dtype))


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class SparseArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A read-only array that holds only a few of its values, and that xarray takes in place of numpy's.

    Indexing, transposing, arithmetic and totals keep it sparse. Anything else works on a dense copy.
    pydata's ``sparse`` cannot serve: it holds no text, and refuses ``.values``.
    """

    def __init__(self, shape: Sequence[int], keys: Array, entries: Array, fill: Any) -> None:
        """``keys`` are flat positions. Of equal ones, the last counts."""
        self.shape, self.ndim, self.size, self.dtype = tuple(shape), len(shape), math.prod(shape), entries.dtype
        self.keys, last = np.unique(keys[::-1], return_index=True)
        self.entries, self.fill = entries[::-1][last], np.asarray(fill, entries.dtype)

    def __repr__(self) -> str:
        return f"<{len(self.keys):,} values on a sparse grid>"

    def __len__(self) -> int:
        return self.shape[0]

    def __dask_tokenize__(self) -> Any:
        return self.shape, self.keys.tobytes(), self.entries.tolist(), str(self.fill)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.size > _LARGEST_DENSE:
            grid = " x ".join(f"{size:,}" for size in self.shape)
            raise InputError(
                f"A table of {grid} labels is nearly empty, and too large to fill in (the limit is 2^31 values). "
                "Select a part of the stacks first."
            )
        dense = np.full(self.size, self.fill, self.dtype)
        dense[self.keys] = self.entries
        dense.flags.writeable = bool(copy)  # or a change to `.values` would vanish without a word
        return np.asarray(dense.reshape(self.shape), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)):
            raise AttributeError(name)
        return lambda *arguments, **options: getattr(np.asarray(self), name)(*arguments, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function in (np.result_type, np.shape, np.ndim):
            return function(*(np.broadcast_to(a.fill, a.shape) if a is self else _dense(a) for a in arguments))
        if function is np.full_like and arguments[0] is self:
            value = np.asarray([*arguments, options.get("fill_value")][1], options.get("dtype") or self.dtype)
            return SparseArray(self.shape, self.keys[:0], value[None][:0], value)
        if function in _REDUCTIONS and len(arguments) == 1 and options.get("axis") is None:
            blanks = self.size - len(self.keys)
            fill = [self.fill * blanks if function is np.sum else self.fill][:blanks]
            return function(np.append(self.entries, fill) if fill else self.entries)
        return function(*_dense(arguments), **{name: _dense(value) for name, value in options.items()})

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        own = [value for value in inputs if isinstance(value, SparseArray) and value.shape == self.shape]
        if method != "__call__" or options or ufunc.nout > 1 or len(own) != sum(np.ndim(v) > 0 for v in inputs):
            return getattr(ufunc, method)(*_dense(inputs), **options)
        keys = np.append(np.unique(np.concatenate([array.keys for array in own])), -1)  # the last gives the fill
        results = ufunc(*(value.look_up(keys) if isinstance(value, SparseArray) else value for value in inputs))
        return SparseArray(self.shape, keys[:-1], results[:-1], results[-1])

    def look_up(self, keys: Array) -> Array:
        """The values at these flat positions."""
        at = np.searchsorted(self.keys, keys)
        at = np.where(np.append(self.keys, -1)[at] == keys, at, len(self.keys))
        return np.asarray(np.append(self.entries, self.fill)[at], self.dtype)

    @property
    def real(self) -> "SparseArray":
        return self

    @property
    def imag(self) -> Any:
        return self * 0

    def astype(self, dtype: Any, **options: Any) -> "SparseArray":
        return SparseArray(self.shape, self.keys, self.entries.astype(dtype), self.fill.astype(dtype))

    def transpose(self, order: Sequence[int]) -> "SparseArray":
        positions, shape = np.unravel_index(self.keys, self.shape), [self.shape[axis] for axis in order]
        keys = np.ravel_multi_index([positions[axis] for axis in order], shape)
        return SparseArray(shape, np.asarray(keys), self.entries, self.fill)

    def _positions(self, key: tuple[Any, ...]) -> list[Array] | None:
        """For each axis, the positions that a key picks, as arrays that broadcast to the result's shape."""
        arrays = [part for part in key if np.ndim(part)]
        if any(part is None or np.asarray(part).dtype == bool for part in key):
            return None
        cut = next((i for i, part in enumerate(key) if part is ...), len(key))
        given = [part for part in key if part is not ...]
        key = (*given[:cut], *[slice(None)] * (self.ndim - len(given)), *given[cut:])
        picks = [np.asarray(np.arange(size)[part]) for size, part in zip(self.shape, key, strict=True)]
        if not (slices := sum(isinstance(part, slice) for part in key)):
            return list(np.broadcast_arrays(*picks)) if len({pick.ndim for pick in picks}) > 1 else picks
        if arrays and (slices < self.ndim - 1 or np.ndim(arrays[0]) > 1):
            return None
        along = iter(np.ix_(*(pick for pick in picks if pick.ndim)))
        return [next(along) if pick.ndim else pick for pick in picks]

    def __getitem__(self, key: Any) -> Any:
        if (picks := self._positions(key if isinstance(key, tuple) else (key,))) is None:
            return np.asarray(self)[key]
        shape = np.broadcast_shapes(*(pick.shape for pick in picks))
        is_outer = (
            math.prod(len(np.unique(pick)) for pick in picks)
            == math.prod(shape)
            == math.prod(pick.size for pick in picks)
        )
        if math.prod(shape) <= _ALWAYS_DENSE or not is_outer:
            return self.look_up(np.asarray(np.ravel_multi_index(picks, self.shape)))
        keys, is_kept = np.zeros_like(self.keys), np.ones(len(self.keys), bool)
        for pick, size, old in zip(picks, self.shape, np.unravel_index(self.keys, self.shape), strict=True):
            moved = np.full(size, -1)
            moved[pick.ravel()] = np.arange(pick.size)
            is_kept &= moved[old] >= 0
            keys += moved[old] * (_strides(shape)[int(np.argmax(pick.shape))] if pick.size > 1 else 0)
        return SparseArray(shape, keys[is_kept], self.entries[is_kept], self.fill)


def _dense(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_dense, value))
    return np.asarray(value) if isinstance(value, SparseArray) else value


def is_sparse(table: xr.Variable | xr.DataArray) -> bool:
    """Whether the table's data is a `SparseArray`."""
    return isinstance(table.data, SparseArray)


def _entries(table: xr.Variable) -> tuple[Array, Array]:
    """The position of each value that is not the fill value, and those values."""
    data = table.data
    if isinstance(data, SparseArray) and not _is_filled(data.fill):
        is_filled = _is_filled(data.entries)
        return np.stack(np.unravel_index(data.keys[is_filled], data.shape), axis=1), data.entries[is_filled]
    is_filled = _is_filled(values := table.values)
    return np.argwhere(is_filled), values[is_filled]


def unique_cells(cells: Array) -> tuple[Array, Array]:
    """The distinct cells in the grid's order, and for each given cell its row among them."""
    keys = cells @ np.array(_strides(cells.max(axis=0, initial=0) + 1), np.int64)
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return cells[first], inverse


def is_among(cells: Array, others: Array) -> Array:
    """For each cell, whether it is one of the others."""
    rows = unique_cells(np.concatenate([cells, others]))[1]
    return np.isin(rows[: len(cells)], rows[len(cells) :])


def project(cells: Array, dims: Sequence[Hashable], onto: Sequence[Hashable]) -> Array:
    """Drop the columns of these cells that belong to other dimensions than ``onto``."""
    return cells[:, [list(dims).index(dim) for dim in onto]]


def cells_of(table: xr.Variable, dims: Sequence[Hashable]) -> Array:
    """The cells along these of its dimensions where the table holds anything but its fill value."""
    return unique_cells(project(_entries(table)[0], table.dims, dims))[0]


def _flat_keys(sizes: Mapping[Any, int], dims: Sequence[Hashable], cells: Array) -> Array:
    """The flat position of each value in the rows at these cells."""
    steps = dict(zip(sizes, _strides(list(sizes.values())), strict=True))
    keys = cells @ np.array([steps.get(dim, 0) for dim in dims], np.int64)
    for dim in (dim for dim in sizes if dim not in dims):
        keys = keys[..., None] + np.arange(sizes[dim]) * steps[dim]
    return np.asarray(keys)


def rows_of(table: xr.Variable, dims: Sequence[Hashable], cells: Array) -> Array:
    """The table's values at each cell. Its other dimensions follow the first, and those that it lacks do not count."""
    if isinstance(table.data, SparseArray):
        return table.data.look_up(_flat_keys(table.sizes, dims, cells))
    own = [dim for dim in table.dims if dim in dims]
    values = np.moveaxis(table.values, [table.dims.index(dim) for dim in own], range(len(own)))
    return np.asarray(values[tuple(project(cells, dims, own).T)] if own else values[None].repeat(len(cells), axis=0))


def on_grid(
    sizes: Mapping[Any, int], dims: Sequence[Hashable], cells: Array, rows: Array, base: xr.Variable | None = None
) -> xr.Variable:
    """A table of these sizes with the rows at their cells: the inverse of `rows_of`. Of equal cells, the last counts.

    Elsewhere it holds the values of ``base``, which may be smaller, or else the fill value.
    """
    shape, empty = list(sizes.values()), blank((), rows.dtype)
    held = 0 if base is None else len(base.data.keys) if is_sparse(base) else base.size
    most = max(_ALWAYS_DENSE, _MOST_BLANKS_PER_VALUE * (rows.size + held))
    if math.prod(shape) > most and empty.dtype.kind in "biufO":
        keys, entries = _flat_keys(sizes, dims, cells).ravel(), rows.astype(empty.dtype).ravel()
        if base is not None:
            positions, values = _entries(base)
            keys, entries = np.append(_flat_keys(sizes, base.dims, positions), keys), np.append(values, entries)
        return xr.Variable(tuple(sizes), SparseArray(shape, keys, entries, empty))
    dense, own = blank(shape, rows.dtype), [dim for dim in sizes if dim in dims]
    if base is not None:
        corner: Any = (*map(slice, base.shape), ...)
        dense[corner] = base.values
    if len(rows):
        view = np.moveaxis(dense, [list(sizes).index(dim) for dim in own], range(len(own)))
        index: Any = (*project(cells, dims, own).T, ...)
        view[index] = rows if own else rows[-1, ...]
    return xr.Variable(tuple(sizes), dense)


def grown(table: xr.Variable, sizes: Mapping[Any, int]) -> xr.Variable:
    """Pad a table with its fill value to the sizes of a grid that has gained labels."""
    sizes = {dim: sizes[dim] for dim in table.dims}
    if sizes == table.sizes:
        return table
    result = on_grid(sizes, table.dims, np.zeros((0, table.ndim), int), blank((0,), table.dtype), table)
    result.attrs = table.attrs
    return result
