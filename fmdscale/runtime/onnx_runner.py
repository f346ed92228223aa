"""Running a network on the CPU through ONNX Runtime.

A graph file holds a network's operations and no weights, so fine-tuned weights run through the same file.
"""

import threading
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime

from fmdscale.errors import InputError
from fmdscale.kernels.threads import available_cores
from fmdscale.kernels.types import Array, Floats

_ERRORS_ONLY = 3


class OnnxRunner:
    """Any number of threads may call it at once."""

    def __init__(self, graph: bytes, weights: Mapping[str, Array]) -> None:
        self._graph, self._loading = graph, threading.Lock()
        self._weights = {name: np.ascontiguousarray(value, np.float32) for name, value in weights.items()}
        self._sessions: dict[int, onnxruntime.InferenceSession] = {}

    def _session(self, threads: int) -> onnxruntime.InferenceSession:
        with self._loading:
            if threads not in self._sessions:
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = threads, _ERRORS_ONLY
                options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other threads have work
                values = [onnxruntime.OrtValue.ortvalue_from_numpy(value) for value in self._weights.values()]
                options.add_external_initializers(list(self._weights), values)
                self._sessions[threads] = onnxruntime.InferenceSession(self._graph, options, ["CPUExecutionProvider"])
            return self._sessions[threads]

    def __call__(self, tiles: Sequence[Floats], *extras: Sequence[Array]) -> list[Floats]:
        """Each of ``extras`` has an entry for each tile. Tiles go one at a time, so that batching changes no bit."""
        session, results = self._session(available_cores()), []
        names = [given.name for given in session.get_inputs()]
        for tile, *others in zip(tiles, *extras, strict=True):
            inputs = [np.ascontiguousarray(values[None], np.float32) for values in (tile[None], *others)]
            results.append(session.run(None, dict(zip(names, inputs, strict=True)))[0][0, 0])
            if not np.isfinite(results[-1].sum()):
                raise InputError("The network overflowed: these images are far outside what it was trained on.")
        return results
