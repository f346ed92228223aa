import io
import subprocess
import sys

import matplotlib
import numpy as np
import pytest

import fmdscale as fs
from fmdscale import plots


def simulated(**settings):
    return fs.simulate("nuclei", **{"shape": (128, 128)} | settings)["raw"]


def lines(figure):
    return [line.get_xydata() for line in figure.axes[0].lines]


def svg(figure):
    content = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(content, format="svg")
    return content.getvalue()


def test_variance_shows_the_true_noise_and_the_line_that_denoising_uses():
    raw = simulated(gain=2, read_noise=2, offset=10)
    points, fit = lines(plots.variance(raw))
    assert np.median(points[:, 1] / (2 * (points[:, 0] - 10) + 4)) == pytest.approx(1, abs=0.05)
    noise = fs.estimate_noise(raw).squeeze().compute()
    assert fit[:, 1] == pytest.approx(noise["a"].item() * fit[:, 0] + noise["b"].item())


def test_the_spectrum_falls_along_the_axis_on_which_noise_is_correlated():
    white = np.random.default_rng(0).normal(100, 5, (6, 128, 129))
    along_y, along_x, _ = lines(plots.spectrum(white[..., 1:] + white[..., :-1]))
    assert along_y[:, 1] == pytest.approx(1, abs=0.1)
    assert along_x[:, 1] == pytest.approx(1 + np.cos(2 * np.pi * along_x[:, 0]), abs=0.25)


def test_drift_follows_the_scene():
    raw = fs.simulate("filaments", captures=5)["raw"].values[0, 0, 0]
    along_y, along_x = lines(plots.drift(np.stack([np.roll(frame, 2 * i, axis=1) for i, frame in enumerate(raw)])))
    assert along_y[:, 1] == pytest.approx(0, abs=0.3)
    assert along_x[:, 1] == pytest.approx([-4, -2, 0, 2, 4], abs=0.3)


def test_bleaching_has_a_line_for_each_stack_that_leaves_out_the_offset():
    courses = lines(plots.bleaching(simulated(fovs=2, bleaching=0.1, offset=100, read_noise=0, dtype="uint16")))
    assert [list(course[:, 1]) for course in courses] == [pytest.approx(100 * 0.9 ** np.arange(8), abs=4)] * 2


def test_clipping_is_the_share_at_the_top():
    raw = np.minimum(simulated().values[0, 0, 0], 50)
    assert lines(plots.clipping(raw))[0][:, 1] == pytest.approx(100 * (raw == 50).mean(axis=(1, 2)))


def test_before_and_after_share_a_scale_and_the_result_is_found_by_its_labels():
    raw = simulated(fovs=2, captures=2)
    figure = plots.before_after(raw.sel(fov=2), raw / 2)
    before, after, residual = (axes.images[0] for axes in figure.axes[:3])
    frame = raw.sel(fov=2).values[0, 0, 0]
    np.testing.assert_array_equal([one.get_array() for one in (before, after, residual)], [frame, frame / 2, frame / 2])
    assert before.get_clim() == after.get_clim()
    assert sum(residual.get_clim()) == 0


def test_a_result_of_another_stack_is_refused():
    raw = simulated(fovs=2)
    with pytest.raises(fs.InputError, match="fov"):
        plots.before_after(raw.sel(fov=1), raw.sel(fov=2))


def test_a_plot_of_one_stack_says_how_to_choose_it():
    with pytest.raises(fs.InputError, match=r"\.sel\(fov="):
        plots.variance(simulated(fovs=2))


def test_dollars_in_a_label_stay_text():
    label = r"$5 \frac{ $"
    assert f"sample={label}" in svg(plots.clipping(simulated().assign_coords(sample=[label])))


@pytest.mark.parametrize("plot", [plots.variance, plots.spectrum, plots.drift, plots.bleaching])
def test_blank_frames_are_explained(plot):
    assert "Not measured" in svg(plot(np.zeros((2, 40, 40))))


def test_plots_leave_pyplot_alone():
    code = (
        "import sys, numpy; from fmdscale import plots\n"
        "plots.before_after(numpy.eye(9), numpy.eye(9)); print('matplotlib.pyplot' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
