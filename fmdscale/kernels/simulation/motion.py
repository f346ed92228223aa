"""The motion of a living sample under the microscope."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from fmdscale.kernels.simulation.processes import smooth_process, tethered_walk, transients
from fmdscale.kernels.simulation.scenes import Shape, smooth_field
from fmdscale.kernels.types import Array


class Motion:
    """Moves frames by a steady ``drift`` of ``(y, x)`` pixels a frame, a rigid ``jitter`` and a ``warp``.

    Jitter is that of an awake animal's brain: a heartbeat, a tremor, and now and then a lurch. A warp stretches the
    tissue smoothly, and shears the rows as a scanner does when the sample moves during a frame. Both are root mean
    squares along each axis, in pixels.
    """

    def __init__(self, rng: Generator, shape: Shape, drift: Array, jitter: float, warp: float) -> None:
        self._drift, self._jitter, self._warp = drift, jitter, warp
        self._beat, self._beat_axis = (
            rng.uniform(1, 2),
            np.sqrt(2) * np.sin(rng.uniform(0, np.pi) + np.array([0, 1.57])),
        )
        self._tremor, self._lurches = tethered_walk(rng, 2, 3), transients(rng, np.full(4, 0.01), 0.5, 8)
        if warp:
            rows = np.linspace(0, np.pi, shape[0])[:, None] + np.zeros(shape)
            self._modes = np.stack([np.cos(rows), np.cos(2 * rows), *(smooth_field(rng, shape, 96) for _ in range(3))])
            self._strains = smooth_process(rng, 2 * len(self._modes), 1.5)

    def shift(self, capture: int) -> Array:
        """The rigid part, as ``(y, x)``."""
        if not self._jitter:
            return self._drift * capture
        lurches = self._lurches(capture)
        shake = 0.6 * np.sin(self._beat * capture) * self._beat_axis + 0.45 * self._tremor(capture)
        return np.asarray(self._drift * capture + self._jitter * (shake + 1.8 * (lurches[:2] - lurches[2:])))

    def move(self, frame: Array, capture: int) -> Array:
        shift = self.shift(capture)
        if self._warp:
            warp = self._warp / 2 * np.einsum("ak,kyx->ayx", self._strains(capture).reshape(2, -1), self._modes)
            frame = ndimage.map_coordinates(frame, np.indices(frame.shape) - shift[:, None, None] - warp, mode="mirror")
        elif shift.any():
            frame = ndimage.shift(frame, shift, mode="mirror")
        return np.asarray(np.maximum(frame, 0))
