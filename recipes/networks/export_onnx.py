"""Write fmdnet's branches into the package as ONNX graphs without weights. Run it after changing the network.

python recipes/networks/export_onnx.py
"""

import io
import warnings
from pathlib import Path

import onnx
import torch

from fmdscale.kernels.neighbours.groups import GROUPS
from fmdscale.nets.fmdnet import FmdNet

_INPUTS = {
    "frame": {"frame": (1, 64, 64), "spectrum": (8, 8), "has_level": (1, 1, 1)},
    "context": {
        "frame": (1, 64, 64),
        "means": (GROUPS, 4, 32, 32),
        "counts": (GROUPS, 32, 32),
        "a": (1, 1, 1),
        "b": (1, 1, 1),
        "spectrum": (8, 8),
    },
}


def graph_of(branch):
    """Each weight is declared under its name in a weights file, and left for the runtime to supply."""
    model, shapes, file = FmdNet(with_context=True).eval(), _INPUTS[branch], io.BytesIO()
    for weight in model.parameters():
        torch.nn.init.normal_(weight)  # the exporter would merge weights that are equal
    free_axes = {
        name: {len(shape) - 1: f"{name}_y", len(shape): f"{name}_x"} for name, shape in shapes.items() if shape[-1] > 8
    }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.branch(branch),
            tuple(torch.ones(1, *shape) for shape in shapes.values()),
            file,
            input_names=list(shapes),
            output_names=["denoised"],
            dynamic_axes=free_axes,
            do_constant_folding=False,
            opset_version=17,
            dynamo=False,
        )
    proto = onnx.load_from_string(file.getvalue())
    prefix, weights = "context." * (branch == "context"), {tensor.name for tensor in proto.graph.initializer}
    for node in proto.graph.node:
        node.input[:] = [prefix * (name in weights) + name for name in node.input]
    for tensor in proto.graph.initializer:
        tensor.name = prefix + tensor.name
        onnx.external_data_helper.set_external_data(tensor, "weights")
        tensor.ClearField("raw_data")
    return proto.SerializeToString()


if __name__ == "__main__":
    for name in _INPUTS:
        (Path(__file__).parents[2] / "fmdscale/weights" / f"fmdnet-{name}.onnx").write_bytes(graph_of(name))
