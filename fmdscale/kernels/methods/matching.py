"""Block matching: for each 8x8 block on a grid of 4, its most similar blocks nearby.

The search goes by displacement. Squared differences are summed in 4x4 cells, a block's distance
is that of four cells, and a vector holds 16 neighbouring cells.
"""

import numpy as np

from fmdscale.kernels.jit import inline, kernel
from fmdscale.kernels.methods.patches import FAR, STEP, disc_widths, split_phases
from fmdscale.kernels.simd import (
    LANES,
    Vector,
    aligned_zeros,
    load,
    maximum,
    minimum,
    shuffle,
    splat,
    store,
    tag,
)
from fmdscale.kernels.types import Array, Floats

_INDEX_MASK = 2047  # a distance carries its displacement's index in these bits: radii up to 22
_STRIP = LANES - 1  # blocks in a vector of cells
_NO_MATCH = np.float32(1e29)
_next_lane = shuffle([*range(1, LANES), 0])


@inline
def _column(phases: Floats, at: int, row: int) -> Vector:
    return load(phases, at), load(phases, at + row), load(phases, at + 2 * row), load(phases, at + 3 * row)


@inline
def _add_squares(sums: Vector, own: Vector, other: Vector) -> Vector:
    a, b, c, d = own[0] - other[0], own[1] - other[1], own[2] - other[2], own[3] - other[3]
    return sums + a * a + b * b + c * c + d * d


@inline
def _keep_best(buckets: Floats, best: Floats, count: int) -> None:
    """Sort the ``count`` least of the buckets' entries into ``best``, without a branch."""
    best[:] = np.inf
    for entry in range(len(buckets) // LANES):
        distance = load(buckets, entry * LANES)
        for rank in range(min(entry + 1, count)):
            held = load(best, rank * LANES)
            store(best, rank * LANES, minimum(held, distance))
            distance = maximum(held, distance)


@kernel
def match_blocks(guide: Floats, radius: int, count: int) -> Array:
    """The ``count`` best matches within a disc, best first, as ``(rows, columns, count)``.

    A match is the index of its displacement in the square of side ``2 * radius + 1``. Each block
    is its own first match. Both sides of ``guide`` are multiples of 4.

    Candidates are dealt into buckets that keep two each, which costs three operations a candidate
    where a sorted list costs 32. A match is lost only when two better ones share its bucket.
    """
    side = 2 * radius + 1
    itself = side * side // 2
    rows, columns = guide.shape[0] // STEP - 1, guide.shape[1] // STEP - 1
    phases = split_phases(guide, radius, FAR)
    cells = phases.shape[2]
    row = STEP * cells
    shifts = np.arange(-radius, radius + STEP)
    shifts = shifts % STEP * cells + shifts // STEP
    reach = disc_widths(radius)
    matches = np.empty((rows, columns, count), np.uint16)
    bucket_count = 32 if count <= 16 else 128
    above = aligned_zeros(side * side * LANES)
    buckets, best = aligned_zeros(2 * bucket_count * LANES), aligned_zeros(count * LANES)
    labels = best.view(np.int32)
    zero = splat(0)
    for left in range(0, columns, _STRIP):
        for cell_row in range(rows + 1):
            origin = (STEP * cell_row + radius) * row + radius // STEP + 1 + left
            own0, own1 = _column(phases, origin, row), _column(phases, origin + cells, row)
            own2, own3 = _column(phases, origin + 2 * cells, row), _column(phases, origin + 3 * cells, row)
            buckets[:] = np.inf
            seen = 0
            for dy in range(side):
                line = origin + (dy - radius) * row
                first = radius - reach[dy]
                # A column of candidate pixels serves four displacements, each at another stage.
                one, two, three = zero, zero, zero
                for dx in range(first, side - first + STEP - 1):
                    other = _column(phases, line + shifts[np.uintp(dx)], row)
                    cell = _add_squares(three, own3, other)
                    three = _add_squares(two, own2, other)
                    two = _add_squares(one, own1, other)
                    one = _add_squares(zero, own0, other)
                    if dx < first + STEP - 1:
                        continue
                    index = dy * side + dx - (STEP - 1)
                    pair = cell + _next_lane(cell, cell)
                    distance = pair + load(above, seen * LANES)
                    store(above, seen * LANES, pair - np.float32(index == itself))
                    distance = tag(distance, index, _INDEX_MASK)
                    at = (seen & (bucket_count - 1)) * 2 * LANES
                    least = load(buckets, at)
                    store(buckets, at, minimum(least, distance))
                    store(buckets, at + LANES, minimum(load(buckets, at + LANES), maximum(least, distance)))
                    seen += 1
            if cell_row == 0:
                continue
            _keep_best(buckets, best, count)
            for lane in range(min(_STRIP, columns - left)):
                for rank in range(count):
                    place = np.uintp(rank * LANES + lane)
                    match = labels[place] & _INDEX_MASK if best[place] < _NO_MATCH else itself
                    matches[cell_row - 1, left + lane, rank] = match
    return matches
