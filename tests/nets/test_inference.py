import pickle

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import fmdscale as fs

torch = pytest.importorskip("torch")

from fmdscale.nets import inference  # noqa: E402
from fmdscale.nets.weights import ARCHITECTURES, decode_weights, encode_weights, spec_of  # noqa: E402

FRAMES = fs.simulate("nuclei", shape=(64, 96), captures=3).raw.values[0, 0, 0]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def random_weights(architecture, path):
    torch.manual_seed(0)
    model = ARCHITECTURES[architecture]()
    for name, value in model.state_dict().items():
        if value.ndim == 4:
            torch.nn.init.kaiming_normal_(value)
        elif "running" in name:
            value.uniform_(*((0.5, 2) if name.endswith("var") else (-0.2, 0.2)))
    path.write_bytes(encode_weights(model, spec_of(architecture, model, centre=20.0, scale=60.0)))
    return model.eval()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["dncnn", "dncnn-direct", "n2n", "n2n-bn"])
def test_folded_and_reduced_inference_matches_the_eager_model(architecture, device, tmp_path):
    model = random_weights(architecture, tmp_path / "w.safetensors")
    with torch.no_grad():
        expected = 20 + 60 * model((torch.tensor(FRAMES[:, None]).float() - 20) / 60)[:, 0].numpy()
    ours = fs.denoise(FRAMES, architecture.partition("-")[0], weights=tmp_path / "w.safetensors", device=device)
    assert np.std(ours - expected) < 0.06 * np.std(expected)


@pytest.mark.parametrize("architecture", ["dncnn", "n2n", "fmdnet"])
def test_the_halo_covers_everything_that_a_pixel_sees(architecture, tmp_path):
    model = random_weights(architecture, tmp_path / "w.safetensors")
    line = torch.rand(1, 1, 32, 2 * 256 + 32, requires_grad=True)
    extras = (torch.ones(1, 8, 8), torch.ones(1, 1, 1, 1)) if architecture == "fmdnet" else ()
    # A tile begins and ends at a multiple.
    model(line, *extras)[..., 256:288].sum().backward()
    seen = np.flatnonzero(line.grad.abs().sum(2).numpy())
    assert model.halo / 2 < max(256 - seen[0], seen[-1] - 287) <= model.halo


@pytest.mark.parametrize("device", DEVICES)
def test_the_authors_checkpoints_load_as_they_are(data, device):
    pair = {
        kind: fs.open_archive(data / f"fmd-pairs/{kind}/mice.tif").raw.squeeze()[128:384, 128:384].values
        for kind in ("raw", "gt")
    }
    classical = fs.psnr(fs.denoise(pair["raw"], "nlm"), pair["gt"])
    for method in ("dncnn", "n2n"):
        assert (
            fs.psnr(
                fs.denoise(pair["raw"], method, weights=data / f"fmd-checkpoints/{method}.pth", device=device),
                pair["gt"],
            )
            > classical
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["dncnn", "n2n"])
def test_reduced_precision_costs_the_authors_networks_a_fraction_of_a_count_even_at_the_edge(data, method, device):
    weights = data / f"fmd-checkpoints/{method}.pth"
    with torch.no_grad():
        scaled = decode_weights(weights.read_bytes(), weights)[0].eval()(torch.tensor(FRAMES[:, None]) / 255 - 0.5)
    errors = fs.denoise(FRAMES, method, weights=weights, device=device) - (255 * scaled[:, 0].numpy() + 127.5)
    assert np.sqrt(np.mean(errors**2)) < 0.25


def test_eight_bit_weights_need_the_range_of_other_data(tmp_path):
    torch.save(random_weights("dncnn", tmp_path / "w").state_dict(), weights := tmp_path / "w.pth")
    for frames in (FRAMES.astype(np.uint16), FRAMES * 16.0, FRAMES / 255):
        with pytest.raises(fs.InputError, match="data_range"):
            fs.denoise(frames, "dncnn", weights=weights)
    wide = fs.denoise(FRAMES.astype(np.uint16) * 16, "dncnn", weights=weights, data_range=255 * 16)
    np.testing.assert_allclose(wide / 16, fs.denoise(FRAMES, "dncnn", weights=weights), atol=1e-3)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_bad_weights_are_refused_and_a_pickle_is_never_run(tmp_path):
    random_weights("n2n", good := tmp_path / "good")
    (tmp_path / "short").write_bytes(good.read_bytes()[:-100])
    (tmp_path / "pickle").write_bytes(pickle.dumps({"w": Payload(tmp_path / "ran")}, protocol=2))
    torch.save({"conv.weight": torch.ones(3)}, tmp_path / "other")
    torch.save({"epoch": 3}, tmp_path / "more")
    messages = {
        "good": "weights of n2n, not of dncnn",
        "short": "cannot be used",
        "pickle": "more than tensors",
        "other": "fit none",
        "more": "more than",
        "missing": "does not exist",
    }
    for name, message in messages.items():
        with pytest.raises(fs.InputError, match=f"{name}.*{message}"):
            fs.denoise(FRAMES, "dncnn", weights=tmp_path / name)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(fs.InputError, match="is a folder"):
        fs.denoise(np.ones((8, 8)), "fmdnet", weights=tmp_path)
    with pytest.raises(fs.InputError, match="needs weights"):
        fs.denoise(FRAMES, "n2n")


def test_a_gpu_that_is_not_there_is_an_error_at_once():
    with pytest.raises(fs.ClusterError, match="no such GPU"):
        fs.denoise(fs.simulate().raw, "fmdnet", device=f"cuda:{torch.cuda.device_count()}")


def test_a_network_is_loaded_once_for_all_threads(tmp_path, monkeypatch):
    random_weights("dncnn", tmp_path / "w")
    monkeypatch.setattr(inference, "_runners", {})
    made, original = [], inference.Runner
    monkeypatch.setattr(inference, "Runner", lambda *parts: made.append(1) or original(*parts))
    fs.denoise(fs.simulate(shape=(16, 16), captures=2).raw, "dncnn", weights=tmp_path / "w").compute(num_workers=4)
    assert made == [1]


def test_running_out_of_memory_shrinks_the_batch_and_then_the_tile(tmp_path):
    random_weights("dncnn", tmp_path / "w")
    runner = inference.Runner(*decode_weights((tmp_path / "w").read_bytes(), "w"), torch.device("cpu"))
    tiles, room = list(FRAMES.astype(np.float32)), [np.inf]

    def limit(module, inputs):
        if inputs[0].numel() > room[0]:
            raise torch.OutOfMemoryError

    runner.model.register_forward_pre_hook(limit)
    expected = runner(tiles)
    for room[0] in (2 * 64 * 96, 60 * 60):
        assert np.std(np.subtract(runner(tiles), expected)) < 0.01 * np.std(expected)
    room[0] = 100
    with pytest.raises(fs.ClusterError, match="no memory left"):
        runner(tiles)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_full_gpu_still_finishes_and_agrees_with_the_cpu(monkeypatch):
    monkeypatch.setattr(inference, "_runners", {})
    archive = fs.simulate("filaments", shape=(1024, 1024), captures=2).squeeze().compute()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(110e6 / torch.cuda.get_device_properties(0).total_memory)
    try:
        scores = [
            fs.psnr(fs.denoise(archive.raw, "fmdnet", device=device), archive.reference) for device in ("cuda", "cpu")
        ]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert min(runner.most_pixels for runner in inference._runners.values()) < 2**21
    np.testing.assert_allclose(*scores, atol=0.01)


@pytest.mark.parametrize("photons", [0.2, 5, 500])
def test_fmdnet_invents_nothing_in_a_flat_field(photons):
    frame = 100 + 2 * np.random.default_rng(0).poisson(photons, (256, 256))
    strongest = abs(gaussian_filter(frame - frame.mean(), 1.3)).max()  # chance makes a few spots in the raw frame too
    for noise in ("auto", (2, -200)):
        clean = fs.denoise(frame, "fmdnet", noise=noise)
        assert clean.std() < 0.08 * frame.std() and abs(gaussian_filter(clean - frame.mean(), 1.3)).max() < strongest
        assert clean.mean(dtype=float) - 100 == pytest.approx(frame.mean() - 100, rel=0.005)


def test_fmdnet_beats_bm3d_on_a_real_stack_and_keeps_other_microscopes_brightness(data):
    stack = fs.open_archive(data / "fmd/Confocal_BPAE_B").sel(fov=2).isel(capture=slice(20, 24)).compute()
    assert (
        fs.psnr(fs.denoise(stack.raw, "fmdnet", neighbours=0), stack.reference).mean()
        > fs.psnr(fs.denoise(stack.raw, "bm3d"), stack.reference).mean()
    )
    for file in sorted((data / "other-microscopes").iterdir()):
        raw = fs.open_archive(file).raw.compute()
        checks = fs.check_denoised(raw, fs.denoise(raw, "fmdnet"))
        assert abs(checks.mean_shift).max() < 0.005 and checks.residual_ratio.max() < 1.3
