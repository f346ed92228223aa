"""fmdnet without torch, held against its definition in torch."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fmdscale as fs
from fmdscale.kernels.neighbours.groups import GROUPS
from fmdscale.learned import fmdnet
from fmdscale.runtime.onnx_runner import OnnxRunner

WEIGHTS = Path(fs.__file__).parent / "weights"
MOVIE = fs.simulate("calcium", captures=12, shape=(48, 80), photons=8, offset=100, dtype="uint16").squeeze().compute()


@pytest.mark.parametrize("branch", ["frame", "context"])
def test_the_bundled_graphs_compute_what_torch_does_with_any_weights(branch):
    torch = pytest.importorskip("torch")
    from fmdscale.nets.fmdnet import FmdNet

    torch.manual_seed(0)
    model, rng = FmdNet(with_context=True), np.random.default_rng(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.03)
    frame, spectrum, one = rng.poisson(4, (48, 80)), rng.uniform(0.5, 2, (8, 8)), np.ones((1, 1, 1))
    context = rng.uniform(3, 5, (GROUPS, 4, 24, 40)), rng.integers(0, 9, (GROUPS, 24, 40)), one, one / 2, spectrum
    extras = context if branch == "context" else (spectrum, one)
    weights = {
        name: value.numpy()
        for name, value in model.state_dict().items()
        if ("context" in name) == (branch == "context")
    }
    ours = OnnxRunner((WEIGHTS / f"fmdnet-{branch}.onnx").read_bytes(), weights)([frame], *([part] for part in extras))
    with torch.no_grad():
        expected = model.branch(branch)(*(torch.tensor(part[None]).float() for part in (frame[None], *extras)))
    np.testing.assert_allclose(ours[0], expected[0, 0], atol=1e-4)


def test_it_needs_no_torch():
    script = (
        "import sys; sys.modules['torch'] = None; import fmdscale as fs, numpy as np;"
        "print(fs.denoise(np.random.default_rng(0).poisson(9, (6, 32, 32)), 'fmdnet', noise=(1, 0)).std() < 0.6)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True\n"


def test_weights_without_the_context_branch_take_each_frame_alone(tmp_path):
    tensors = safetensors.numpy.load_file(WEIGHTS / "fmdnet.safetensors")
    described = '{"format": 1, "architecture": "fmdnet", "halo": 208, "multiple": 16}'
    alone = {name: value for name, value in tensors.items() if not name.startswith("context.")}
    safetensors.numpy.save_file(alone, tmp_path / "old", {"fmdscale": described})
    np.testing.assert_array_equal(
        fs.denoise(MOVIE.raw, "fmdnet", weights=tmp_path / "old"), fs.denoise(MOVIE.raw, "fmdnet", neighbours=0)
    )
    safetensors.numpy.save_file(tensors, tmp_path / "wrong", {"fmdscale": described})
    with pytest.raises(fs.InputError, match="fit none"):
        fs.denoise(MOVIE.raw, "fmdnet", weights=tmp_path / "wrong")


def test_neighbours_and_flips_each_bring_the_result_nearer_the_truth():
    alone, default, best = (
        float(fs.psnr(fs.denoise(MOVIE.raw, "fmdnet", **options), MOVIE.reference).mean())
        for options in ({"neighbours": 0}, {}, {"profile": "best"})
    )
    assert alone + 2 < default < best


@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_the_units_of_a_movie_change_nothing(scale):
    a, b, offset = (float(MOVIE[name]) for name in ("a", "b", "offset"))
    noise = MOVIE[["a", "b", "offset"]]
    scaled = noise.assign(a=a * scale, b=b * scale**2, offset=offset * scale)
    expected = fs.denoise(MOVIE.raw, "fmdnet", noise=noise)
    np.testing.assert_allclose(fs.denoise(MOVIE.raw * scale, "fmdnet", noise=scaled) / scale, expected, atol=0.02 * a)


def test_tiles_of_a_movie_leave_no_seam(monkeypatch):
    data = fs.simulate("organelles", captures=4, shape=(32, 448), photons=8, jitter=1).squeeze().compute()
    whole = fs.denoise(data.raw, "fmdnet")
    monkeypatch.setattr(fmdnet._Branch, "largest_tile", 224)
    assert 0 < abs(fs.denoise(data.raw, "fmdnet") - whole).max() < 0.01 * (data.raw - data.reference).std()
