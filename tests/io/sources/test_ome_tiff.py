import os

import fsspec
import pytest
import tifffile
from numpy.testing import assert_array_equal

import fmdscale as fs
from fmdscale.errors import StoreError
from fmdscale.io.opening import open_groups
from fmdscale.lineage import lineage_of


def ome(body, uuid):
    return f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{uuid}">{body}</OME>'


def write_set(folder, movie, claimed=None, name="t"):
    """One file for each capture, each with the whole XML, in an order that their names do not have."""
    blocks = "".join(
        f'<TiffData FirstT="{t}" IFD="0"><UUID FileName="{name}{9 - t}.ome.tif">urn:uuid:{name}{t}</UUID></TiffData>'
        for t in range(len(movie))
    )
    sizes = f'SizeX="7" SizeY="6" SizeZ="1" SizeC="1" SizeT="{claimed or len(movie)}"'
    body = f'<Image ID="Image:0"><Pixels DimensionOrder="XYZCT" Type="uint16" {sizes}>{blocks}</Pixels></Image>'
    folder.mkdir(exist_ok=True)
    for t, frame in enumerate(movie):
        tifffile.imwrite(
            folder / f"{name}{9 - t}.ome.tif", frame, description=ome(body, f"{name}{t}"), metadata=None, ome=False
        )
    return folder


def test_a_set_is_read_once_in_the_order_of_its_xml(tmp_path, pixels, opened):
    write_set(tmp_path / "set", first := pixels(3, 6, 7), name="a1_")
    write_set(tmp_path / "set", second := pixels(3, 6, 7), name="a2_")
    dataset = opened(tmp_path / "set")
    assert_array_equal(dataset.raw, [first, second])
    assert dataset.files.values[0] == "a1_9.ome.tif\na1_8.ome.tif\na1_7.ome.tif"


def test_a_set_opens_from_a_url(tmp_path, pixels, opened):
    folder = write_set(tmp_path / "set", movie := pixels(3, 6, 7))
    fsspec.filesystem("memory").put(str(folder), f"/{tmp_path.name}", recursive=True)
    assert_array_equal(opened(f"memory://{tmp_path.name}").raw, movie)
    assert_array_equal(opened(f"memory://{tmp_path.name}/t8.ome.tif").raw, movie)


def test_a_stacks_id_follows_every_member_and_not_the_one_that_was_opened(tmp_path, pixels):
    def stack_id(name):
        return lineage_of(fs.open_archive(folder / name).raw).ids.item()

    folder = write_set(tmp_path / "set", pixels(3, 6, 7))
    before = stack_id("t9.ome.tif")
    assert stack_id("t8.ome.tif") == before
    os.utime(folder / "t7.ome.tif", (1, 1))
    assert stack_id("t9.ome.tif") != before


def test_no_member_of_a_set_can_be_a_target(tmp_path, pixels):
    folder = write_set(tmp_path / "set", pixels(3, 6, 7))
    with pytest.raises(StoreError, match="never written"):
        fs.save(fs.open_archive(folder / "t9.ome.tif").raw, folder / "t7.ome.tif", overwrite=True)


def test_frames_that_the_xml_claims_and_no_file_holds_are_an_error(tmp_path, pixels, refusal):
    assert "3 of the 1000000000 frames" in refusal(write_set(tmp_path / "set", pixels(3, 6, 7), claimed=10**9))


def test_a_member_of_another_acquisition_is_refused(tmp_path, pixels, refusal):
    folder, other = write_set(tmp_path / "set", pixels(3, 6, 7)), write_set(tmp_path / "b", pixels(3, 6, 7), name="u")
    (other / "u8.ome.tif").replace(folder / "t8.ome.tif")
    assert "t8.ome.tif is of another acquisition" in refusal(folder / "t9.ome.tif")


def test_a_renamed_file_reads_its_own_pixels(tmp_path, pixels, opened):
    folder = write_set(tmp_path / "set", frame := pixels(1, 6, 7))
    (folder / "t9.ome.tif").rename(folder / "renamed.ome.tif")
    write_set(folder, pixels(1, 6, 7))
    assert_array_equal(opened(folder / "renamed.ome.tif").raw, frame[0])


def test_series_of_other_formats_go_into_groups_with_their_scales(tmp_path, pixels):
    scales = {"PhysicalSizeX": 120, "PhysicalSizeXUnit": "nm", "TimeIncrement": 2, "TimeIncrementUnit": "min"}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(
            movie := pixels(2, 2, 6, 7), metadata={"axes": "TCYX", "Channel": {"Name": ["GFP", "GFP"]}, **scales}
        )
        tiff.write(colour := pixels(2, 5, 5, 3, dtype="u1"), photometric="rgb", metadata={"axes": "ZYXS"})
    first, second = (dataset.squeeze() for dataset in open_groups(tmp_path / "a.ome.tif").values())
    assert_array_equal(first.raw.transpose("capture", "channel", ...), movie)
    assert_array_equal(second.raw.transpose("z", "y", "x", "channel"), colour)
    assert first.channel.values.tolist() == ["0 GFP", "1 GFP"]
    assert [first.pixel_size.item(), first.frame_interval.item()] == pytest.approx([0.12, 120])


def test_on_a_plate_the_well_is_the_sample(tmp_path, pixels, opened):
    sizes = 'DimensionOrder="XYZCT" Type="uint16" SizeX="7" SizeY="6" SizeZ="1" SizeC="1" SizeT="1"'
    images = "".join(f'<Image ID="Image:{i}"><Pixels {sizes}><TiffData IFD="{i}"/></Pixels></Image>' for i in range(2))
    wells = "".join(
        f'<Well Row="{row}" Column="4"><WellSample><ImageRef ID="Image:{i}"/></WellSample></Well>'
        for i, row in enumerate([2, 27])
    )
    description, frames = ome(f"<Plate>{wells}</Plate>{images}", "p"), pixels(2, 6, 7)
    tifffile.imwrite(tmp_path / "plate.ome.tif", frames, description=description, metadata=None, ome=False)
    assert_array_equal(opened(tmp_path / "plate.ome.tif").raw.sel(sample=["C5", "AB5"]), frames)


@pytest.mark.parametrize(
    ("own", "cause"), [("<UUID>urn:uuid:t0</UUID>", "without naming it"), ("", "other.ome.tif is missing")]
)
def test_a_frame_of_another_file_is_never_taken_from_this_one(tmp_path, pixels, refusal, own, cause):
    name = "" if own else 'FileName="other.ome.tif"'
    blocks = f'<TiffData IFD="0">{own}</TiffData><TiffData FirstT="1" IFD="0"><UUID {name}>t1</UUID></TiffData>'
    sizes = 'DimensionOrder="XYZCT" Type="uint16" SizeX="7" SizeY="6" SizeZ="1" SizeC="1" SizeT="2"'
    description = ome(f'<Image ID="Image:0"><Pixels {sizes}>{blocks}</Pixels></Image>', "t0")
    tifffile.imwrite(tmp_path / "a.ome.tif", pixels(6, 7), description=description, metadata=None, ome=False)
    assert cause in refusal(tmp_path / "a.ome.tif")
