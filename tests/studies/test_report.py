import base64
import html
import io
import re

import dask.array as da
import numpy as np
import pytest
import tifffile
import xarray as xr
from matplotlib.image import imread

import fmdscale as fs
from fmdscale.studies.report import page as layout

SMALL = {"shape": (64, 64), "captures": 4}


@pytest.fixture
def page(tmp_path):
    return tmp_path / "report.html"


@pytest.fixture
def no_sections(monkeypatch):
    """For tests that look at no chart, since drawing is most of a small report's work."""
    monkeypatch.setattr(layout, "_MOST_SECTIONS", 0)


def words(page, section=None):
    text = page.read_text(encoding="utf-8")
    if section:
        text = text.partition(f'<section id="{section}">')[2].partition("</section>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", text)).split())


def picture(page, alt):
    content = re.search(rf'base64,([^"]*)" alt="{alt}"', page.read_text(encoding="utf-8"))[1]
    return imread(io.BytesIO(base64.b64decode(content)))


def one_stack(**settings):
    return fs.simulate("nuclei", **{"shape": (128, 128)} | settings)["raw"].values[0, 0, 0]


def as_fovs(*stacks):
    return xr.DataArray(np.stack(stacks), {"fov": np.arange(len(stacks)) + 1}, ("fov", "capture", "y", "x"))


def test_the_gain_of_a_stored_result_is_the_gain_against_the_true_scene(cli, tmp_path, page):
    simulated = fs.simulate("filaments", captures=4, shape=(192, 192))
    fs.save(simulated["raw"], tmp_path / "raw.zarr")
    cli("denoise", tmp_path / "raw.zarr", tmp_path / "clean.zarr", "--method", "bm3d")
    run = cli("report", tmp_path / "raw.zarr", "--denoised", tmp_path / "clean.zarr", "-o", page)
    assert run.error is None
    assert "measured 1 stack, with none in need of attention" in run.err
    denoised = fs.open_archive(tmp_path / "clean.zarr")["denoised"]
    before, after = (float(((images - simulated["reference"]) ** 2).mean()) for images in (simulated["raw"], denoised))
    decibels, worth = map(
        float, re.search(r"PSNR gain (\S+) dB : one denoised frame is worth (\S+)", words(page)).groups()
    )
    assert worth == pytest.approx(before / after, rel=0.12)
    assert decibels == pytest.approx(10 * np.log10(before / after), abs=0.5)
    assert "result made by denoise(method=bm3d" in words(page)


def test_stacks_that_need_attention_come_first_each_with_its_reason(page, no_sections):
    healthy = [one_stack(seed=seed) for seed in range(3)]
    faulty = [
        one_stack(bleaching=0.05),
        one_stack(drift=0.6),
        one_stack(gain=1.2),
        np.full_like(healthy[0], 7),
        np.minimum(one_stack(), 50),
    ]
    table = fs.report(as_fovs(*healthy, *faulty), page).set_index("fov")
    assert list(table.loc[1:3, "attention"]) == ["", "", ""]
    assert list(table.loc[1:3, "a"]) == pytest.approx([3] * 3, rel=0.1)
    assert float(re.search(r"falls by (\d+)%", table["attention"][4])[1]) == pytest.approx(100 * (1 - 0.95**7), abs=2)
    assert "from their mean position" in table["attention"][5]
    assert "Its gain is 1." in table["attention"][6]
    assert "the frames are blank" in table["attention"][7]
    assert f"{(faulty[4] == 50).mean():.1%} of the pixels" in table["attention"][8]
    assert re.findall(r"fov=(\d)", words(page, "attention")) == ["8", "6", "7", "5", "4"]
    assert words(page).index("Needs attention") < words(page).index("At a glance")


def test_a_moving_scene_gets_pictures_but_no_gain_by_an_unknown_method(page):
    raw = np.concatenate([one_stack(seed=seed, captures=2) for seed in range(3)])
    table = fs.report(raw, page, denoised=fs.denoise(raw, "nlm"))
    assert table[["psnr_gain", "worth"]].isna().all(axis=None)
    assert "No PSNR gain is given: the scene moves." in words(page)
    assert np.corrcoef(picture(page, "The raw frame")[..., 0].ravel(), raw[0].ravel())[0, 1] > 0.99


def test_pictures_hold_the_pixels_on_the_scale_that_the_caption_gives(page):
    raw = one_stack(captures=1)[0].astype(np.float32)
    raw[0, 0] = np.nan
    removed = np.where(np.arange(128) < 64, 5, -5)
    fs.report(raw, page, denoised=raw - removed)
    before, after, residual = (picture(page, f"The {alt}") for alt in ("raw frame", "denoised frame", "residual"))
    black, white = map(float, re.search(r"Black is (\S+) and white (\S+)\.", words(page)).groups())
    for shown, values in ((before, raw), (after, raw - removed)):
        np.testing.assert_allclose(shown[1:, :, 0], np.clip((values[1:] - black) / (white - black), 0, 1), atol=0.02)
    assert (np.sign(residual[1:, :, 0] - residual[1:, :, 2]) == np.sign(removed)).all()  # red against blue
    assert before[0, 0, 0] > 0.8 > 0.1 > before[0, 0, 2]  # amber


def test_drift_that_noise_hides_still_withholds_the_gain(page, no_sections):
    raw = one_stack(captures=16, drift=0.1)
    (row,) = fs.report(raw, page, denoised=fs.denoise(raw)).itertuples()
    assert row.motion < 0.1
    assert np.isnan(row.worth)


def test_results_are_matched_by_label_and_gaps_are_named(page, no_sections):
    raw = fs.simulate("nuclei", fovs=3, captures=4, shape=(128, 128))["raw"]
    table = fs.report(raw, page, denoised=fs.denoise(raw, "bm3d").sel(fov=[3, 1])).set_index("fov")
    assert (table.loc[[1, 3], "worth"] > 5).all()
    assert np.isnan(table["worth"][2])
    assert "The result has no stack of these labels" in table["attention"][2]


@pytest.mark.parametrize("other", [{"fov": 2}, {"fov": 1, "capture": slice(2)}, {"fov": 1, "x": slice(32)}], ids=str)
def test_a_result_of_other_stacks_is_refused(page, other):
    raw = fs.simulate("nuclei", fovs=2, **SMALL)["raw"]
    with pytest.raises(fs.InputError, match="has no stack with the labels, captures and frame size"):
        fs.report(raw.sel(fov=1), page, denoised=raw.sel(other))
    assert not page.exists()


def test_stacks_with_the_same_labels_are_not_matched_by_chance(page):
    raw = fs.simulate("nuclei", fovs=2, **SMALL)["raw"].assign_coords(fov=[1, 1])
    with pytest.raises(fs.InputError, match="has no stack with the labels"):
        fs.report(raw, page, denoised=raw)


def test_a_result_in_other_units_is_flagged(page, no_sections):
    raw = one_stack()
    (row,) = fs.report(raw, page, denoised=fs.denoise(raw, "bm3d") / 255).itertuples()
    assert "worse than raw" in row.attention


def test_a_file_is_matched_with_its_result_whatever_their_names(cli, tmp_path, page, no_sections):
    tifffile.imwrite(tmp_path / "cells.tif", one_stack(shape=(192, 192)), imagej=True, metadata={"axes": "TYX"})
    cli("denoise", tmp_path / "cells.tif", tmp_path / "clean.tif")
    assert cli("report", tmp_path / "cells.tif", "--denoised", tmp_path / "clean.tif", "-o", page).error is None
    assert float(words(page, "glance").split()[-1]) > 5


def test_stored_checks_flag_a_stack_that_the_sample_would_miss(cli, tmp_path, page, no_sections):
    stacks = [one_stack(seed=fov, gain=60 if fov == 2 else 3, dtype="uint16", **SMALL) for fov in range(1, 6)]
    fs.save(as_fovs(*stacks).rename("raw"), tmp_path / "raw.zarr")
    cli("denoise", tmp_path / "raw.zarr", tmp_path / "clean.zarr", "--noise", "3,-11", "--method", "bm3d")
    table = fs.report(tmp_path / "raw.zarr", page, denoised=tmp_path / "clean.zarr", stacks=1)
    assert list(table["fov"]) == [1]
    assert re.search(r"fov=2 result Only \d+% of the noise's variance was removed", words(page, "attention"))


def test_ragged_stacks_of_several_formats_are_each_measured_without_padding(tmp_path, page):
    folder = tmp_path / "files"
    folder.mkdir()
    shapes = {"a": (8, 64), "b": (3, 64), "c": (1, 64), "d": (2, 48)}
    for name, (captures, side) in shapes.items():
        stack = one_stack(captures=captures, shape=(side, side))
        tifffile.imwrite(folder / f"{name}.tif", stack, imagej=True, metadata={"axes": "TYX"})
    table = fs.report(fs.open_groups(folder, masked=False), page).sort_values("source")
    assert list(table["captures"]) == [8, 3, 1, 2]
    assert "a.tif" in words(page)
    assert abs(table["bleaching"]).max() < 0.05


def test_absent_stacks_are_not_counted(page, no_sections):
    stack = one_stack(**SMALL).astype(np.float32)
    assert list(fs.report(as_fovs(stack, stack * np.nan, stack), page)["fov"]) == [1, 3]
    assert "Stacks 2 Frames 8" in words(page)
    with pytest.raises(fs.InputError, match="nothing but NaN"):
        fs.report(stack * np.nan, page)


@pytest.mark.parametrize("images", [np.ones((1, 1)), np.zeros((3, 9, 40), np.uint8)], ids=["one pixel", "blank"])
def test_images_without_noise_give_a_page_that_says_so(page, images):
    table = fs.report(images, page, denoised=images)
    assert table[["a", "worth"]].isna().all(axis=None)
    assert "No noise model: the frames are blank." in words(page, "attention")


def test_channels_are_configurations_and_planes_stay_in_their_stack(page):
    channels = [one_stack(gain=gain, captures=6, dtype="uint16").reshape(3, 2, 128, 128) for gain in (2, 9)]
    raw = xr.DataArray(np.stack(channels), {"channel": ["GFP", "RFP"]}, ("channel", "z", "capture", "y", "x"))
    table = fs.report(raw.transpose("x", "capture", ...), page)
    assert list(table["a"]) == pytest.approx([2, 9], rel=0.15)
    assert re.search("channel GFP 1 of 1 .* channel RFP 1 of 1", words(page, "glance"))


def test_a_damaged_stack_is_named_and_the_rest_reported(cli, tmp_path, page):
    fs.save(fs.simulate("nuclei", fovs=2, **SMALL)["raw"], tmp_path / "raw.zarr")
    shard = min(path for path in (tmp_path / "raw.zarr/raw/c").rglob("*") if path.is_file())
    shard.write_bytes(shard.read_bytes()[:100])
    run = cli("report", tmp_path / "raw.zarr", "-o", page)
    assert "fov=1" in run.error
    assert "fov=1 unreadable" in words(page, "attention")
    assert picture(page, "The raw frame").shape[:2] == (64, 64)


class CountedReads:
    """A lazy array whose blocks are noise, which notes the blocks that are read."""

    def __init__(self, sizes, chunks):
        self.blocks = set()
        chunks = da.core.normalize_chunks(chunks, tuple(sizes.values()))
        self.images = xr.DataArray(da.map_blocks(self.read, chunks=chunks, meta=np.empty(0)), dims=list(sizes))

    def read(self, block_info=None):
        place = block_info[None]["chunk-location"]
        self.blocks.add(place)
        return np.random.default_rng(place).normal(100, 5, block_info[None]["chunk-shape"])


def test_a_thousand_configurations_give_a_small_page_from_a_sample(page, monkeypatch):
    monkeypatch.setattr(layout, "_MOST_SECTIONS", 2)
    source = CountedReads({"sample": 1000, "fov": 10, "capture": 2, "y": 16, "x": 16}, (1, 1, 2, 16, 16))
    table = fs.report(source.images, page, stacks=50)
    assert len(source.blocks) == table["sample"].nunique() == 50
    assert (table["sample"].min(), table["sample"].max()) == (0, 999)
    assert "50 of 10,000 stacks were measured" in words(page)
    assert "The table has 50 of the 1,000 configurations. Pictures and charts follow for 2." in words(page)
    assert "These are the 40 gravest of 50" in words(page)
    assert page.stat().st_size < 300_000


def test_a_small_configuration_is_not_crowded_out_by_a_large_one(page, no_sections):
    groups = {name: fs.simulate(name, fovs=fovs, **SMALL) for name, fovs in (("nuclei", 5000), ("puncta", 2))}
    assert dict(fs.report(groups, page, stacks=6)["sample"].value_counts()) == {"nuclei": 4, "puncta": 2}


def test_a_long_movie_is_read_in_part_from_end_to_end(page, no_sections):
    source = CountedReads({"capture": 5000, "y": 16, "x": 16}, (10, 16, 16))
    fs.report(source.images, page)
    assert len(source.blocks) < 25
    assert max(source.blocks) == (499, 0, 0)


def test_only_a_report_of_ours_is_overwritten(page, no_sections):
    raw = one_stack(**SMALL)
    fs.report(raw, page, title="first")
    fs.report(raw, page, title="second")
    assert "second" in words(page)
    page.write_text("<!DOCTYPE html><p>Notes on an fmdscale report</p>")
    with pytest.raises(fs.StoreError, match="is no fmdscale report"):
        fs.report(raw, page)
    assert words(page) == "Notes on an fmdscale report"


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("clean.tif", [], "ends in .html"),
        ("folder.html", [], "is no fmdscale report"),
        ("raw.zarr/report.html", [], "Inputs are never written to"),
        ("report.html", ["--stacks", 0], "at least one"),
    ],
)
def test_a_wrong_request_is_one_line_and_writes_nothing(cli, tmp_path, target, options, message):
    fs.save(fs.simulate("nuclei", **SMALL)["raw"], tmp_path / "raw.zarr")
    (tmp_path / "folder.html").mkdir()
    error = cli("report", tmp_path / "raw.zarr", "-o", tmp_path / target, *options).error
    assert message in error
    assert "\n" not in error
    assert not (tmp_path / target).is_file()


def test_on_real_captures_the_gain_agrees_with_captures_that_it_never_saw(data, page, no_sections):
    raw = fs.open_archive(data / "fmd/Confocal_BPAE_B")["raw"].sel(fov=1).squeeze()[:20].compute()
    seen, denoised = raw[8:12], fs.denoise(raw[8:12])
    (row,) = fs.report(seen, page, denoised=denoised).itertuples()
    # The product of a frame's differences from two independent truths holds the noise of neither.
    first, second = raw[[4, 6, 13, 15]].mean("capture"), raw[[5, 7, 12, 14]].mean("capture")
    before, after = (float(((images - first) * (images - second)).mean()) for images in (seen, denoised))
    assert row.worth == pytest.approx(before / after, rel=0.12)


@pytest.mark.parametrize("name", ["lysosome-movie-1.tif", "two-photon-calcium.tif"])
def test_real_live_movies_get_a_gain_from_held_out_pixels(data, page, name, no_sections):
    raw = fs.open_archive(data / "other-microscopes" / name)["raw"]
    (row,) = fs.report(raw, page, denoised=fs.denoise(raw)).itertuples()
    assert 1 < row.psnr_gain < 17


def test_a_time_lapse_shows_its_course_where_it_changes_and_needs_no_attention(page):
    photons = np.full((40, 64, 80), 5.0) + np.arange(80) / 8
    photons[10:20, 38:43, 18:23] = 60
    raw = xr.DataArray(np.random.default_rng(0).poisson(photons), {"pixel_size": 0.3}, ("capture", "y", "x"))
    (row,) = fs.report(raw, page, denoised=fs.denoise(raw)).itertuples()
    assert row.attention == ""
    assert "Raw kymograph along x at y 40: 40 captures" in words(page)
    for name in ("raw", "denoised"):
        assert (
            np.corrcoef(picture(page, f"The {name} kymograph")[..., 0].ravel(), photons[:, 40].clip(max=16).ravel())[
                0, 1
            ]
            > 0.5
        )
    text = page.read_text(encoding="utf-8")
    assert f'top: {100 * 40.5 / 64}%; left: {100 * 20.5 / 80}%"><b>1<' in text
    assert float(re.search(r'width: ([\d.]+)%"><span>5 µm<', text)[1]) == pytest.approx(100 * 5 / (80 * 0.3))


def test_a_volume_gets_a_side_view_through_its_brightest_row(page):
    photons = np.full((12, 48, 64), 5.0)
    photons[3:6, 28:33, 10:40] = 200
    fs.report(xr.DataArray(np.random.default_rng(0).poisson(photons), dims=("z", "y", "x")), page)
    np.testing.assert_array_equal(picture(page, "The raw side view")[..., 0] > 0.5, photons[:, 30] > 100)
    assert "10 px" in words(page)


def test_a_moving_scene_gets_the_worth_that_its_truth_gives(cli, tmp_path, page, no_sections):
    movie = fs.simulate("organelles", captures=24, shape=(128, 128), jitter=1.5, photons=30)
    fs.save(movie["raw"], tmp_path / "raw.zarr")
    cli("denoise", tmp_path / "raw.zarr", tmp_path / "clean.zarr", "--method", "bm3d")
    (row,) = fs.report(tmp_path / "raw.zarr", page, denoised=tmp_path / "clean.zarr").itertuples()
    results = movie["raw"], fs.denoise(movie["raw"], "bm3d")
    before, after = (float(((images - movie["reference"]) ** 2).mean()) for images in results)
    assert row.worth == pytest.approx(before / after, rel=0.2)


def test_a_rerun_does_not_vouch_for_a_result_of_another_noise_model(page, no_sections):
    raw = fs.simulate("organelles", captures=24, shape=(128, 128), jitter=1.5, photons=30)["raw"]
    (row,) = fs.report(raw, page, denoised=fs.denoise(raw, "bm3d", noise=(1, 0))).itertuples()
    assert np.isnan(row.worth)


def test_copies_of_one_frame_are_judged_as_that_frame(page, no_sections):
    still = fs.simulate("nuclei", captures=1, shape=(192, 192), photons=200)
    raw, truth = still["raw"].squeeze(drop=True).expand_dims(capture=2), still["reference"].values
    result = fs.denoise(raw.chunk(), "bm3d")
    (row,) = fs.report(raw, page, denoised=result).itertuples()
    true_worth = np.mean((raw.values - truth) ** 2) / np.mean((result.values - truth) ** 2)
    assert "further from the scene" not in words(page)
    assert np.isnan(row.worth) or row.worth == pytest.approx(true_worth, rel=0.4)


def test_a_long_movie_whose_gain_changes_is_scored_with_its_own_pieces(page, no_sections):
    photons = np.tile(np.linspace(5, 100, 48), (140, 48, 1))
    counts = np.random.default_rng(0).poisson(photons) * np.repeat([2, 6], 70)[:, None, None]
    raw = xr.DataArray(counts, dims=("capture", "y", "x")).chunk()
    fs.report(raw, page, denoised=fs.denoise(raw, "bm3d"))
    assert "another length" not in words(page)


def test_traces_pass_over_a_missing_frame(page):
    raw = one_stack(shape=(48, 48), captures=10).astype(np.float32)
    raw[3] = np.nan
    fs.report(raw, page)
    assert "Raw kymograph" in words(page)
