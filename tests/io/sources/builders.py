"""Small files in the layouts that microscopes write."""

import json
import struct

import pytest
import tifffile

VOLUMES = {
    "hChannels.channelSave": 1,
    "hFastZ.enable": "true",
    "hRoiManager.scanVolumeRate": 10,
    "hStackManager.framesPerSlice": 1,
    "hStackManager.numSlices": 3,
    "hStackManager.stackZStepSize": 8,
}


def write_scanimage(path, pages, settings, first=1, channels=1, is_stamped=False, **tags):
    software = "".join(f"SI.{name} = {value}\n" for name, value in settings.items())
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for i, page in enumerate(pages):
            number = first + i // channels
            text = f"frameNumbers = {number}\nacquisitionNumbers = 1\nframeNumberAcquisition = {number}\n"
            text += f"frameTimestamps_sec = {(number - 1) / 30:.6f}\n" * is_stamped
            tiff.write(page, description=text, software=software, metadata=None, contiguous=False, **tags)
    return path


def write_ome(path, pages, places, sizes, body=""):
    """``places`` gives each page's (t, z, c), and ``sizes`` those that the header claims."""
    blocks = "".join(
        f'<TiffData IFD="{i}" FirstT="{t}" FirstZ="{z}" FirstC="{c}" PlaneCount="1"/>'
        for i, (t, z, c) in enumerate(places)
    )
    claims = 'SizeT="{}" SizeZ="{}" SizeC="{}" SizeY="{}" SizeX="{}"'.format(*sizes, *pages.shape[1:])
    xml = (
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image ID="Image:0">'
        f'<Pixels DimensionOrder="XYCZT" Type="uint16" {claims}>{body}{blocks}</Pixels></Image></OME>'
    )
    tifffile.imwrite(path, pages, description=xml, metadata=None, photometric="minisblack")
    return path


def write_ndtiff(folder, frames, labels, records=None):
    """As ndstorage does, with tags that say 16 bits whatever the pixels are."""
    name, summary, (height, width) = b"a_NDTiffStack.tif", b'{"Prefix": "a"}'.ljust(16), frames.shape[1:]
    data, index = struct.pack("<2sH6I", b"II", 42, 44, 483729, 3, 3, 2355492, len(summary)) + summary, b""
    for i, (label, frame) in enumerate(zip(labels, frames, strict=True)):
        record = json.dumps(records[i] if records else {"Camera": "a"}).encode().ljust(256)
        start = len(data) + 2 + 9 * 12 + 4
        end = start + frame.nbytes
        values = {256: width, 257: height, 258: 16, 259: 1, 262: 1, 273: start, 278: height, 279: frame.nbytes}
        tags = [(code, 4, 1, value) for code, value in values.items()] + [(51123, 2, len(record), end)]
        data += struct.pack("<H", 9) + b"".join(struct.pack("<HHII", *tag) for tag in tags)
        data += struct.pack("<I", (end + len(record)) * (i + 1 < len(frames))) + frame.tobytes() + record
        key = json.dumps(label).encode()
        index += struct.pack("<I", len(key)) + key + struct.pack("<I", len(name)) + name
        index += struct.pack("<8I", start, width, height, frame.itemsize - 1, 0, end, len(record), 0)
    folder.mkdir()
    (folder / name.decode()).write_bytes(data)
    (folder / "NDTiff.index").write_bytes(index)
    return folder


def write_czi(path, tiles, compression=None, **metadata):
    """With Zeiss's own library. Each tile is its pixels, its (x, y) and its plane."""
    czi = pytest.importorskip("pylibCZIrw.czi")
    with czi.create_czi(str(path), compression_options=compression) as document:
        for frame, location, plane in tiles:
            document.write(frame, location=location, plane=plane)
        if metadata:
            document.write_metadata(**metadata)
    return path


def recompress_czi(path, code, encode):
    """Replace the pixels of a file's one uncompressed subblock by ``encode(pixel_bytes)``, which must be no longer."""
    data = bytearray(path.read_bytes())
    block, directory = data.index(b"ZISRAWSUBBLOCK") + 32, data.index(b"ZISRAWDIRECTORY") + 32
    xml_bytes, _, pixel_bytes = struct.unpack_from("<iiq", data, block)
    start = block + 256 + xml_bytes
    encoded = encode(bytes(data[start : start + pixel_bytes]))
    data[start : start + pixel_bytes] = encoded.ljust(pixel_bytes, b"\0")
    struct.pack_into("<q", data, block + 8, len(encoded))
    for entry in (block + 16, directory + 128):
        struct.pack_into("<i", data, entry + 18, code)
    path.write_bytes(data)
    return path


def add_czi_time_stamps(path, times):
    def segment(name, body):
        body = body.ljust(-(-len(body) // 32) * 32, b"\0")
        return struct.pack("<16sqq", name, len(body), len(body)) + body

    with path.open("r+b") as file:
        stamps = struct.pack(f"<ii{len(times)}d", 8 + 8 * len(times), len(times), *times)
        entry = struct.pack("<2s10xqi16s8s80s", b"A1", file.seek(0, 2), 0, b"1" * 16, b"CZTIMS", b"TimeStamps")
        file.write(segment(b"ZISRAWATTACH", struct.pack("<i12x", len(stamps)) + entry + bytes(112) + stamps))
        directory = file.tell()
        file.write(segment(b"ZISRAWATTDIR", struct.pack("<i252x", 1) + entry))
        file.seek(104)
        file.write(struct.pack("<q", directory))


def write_lif(path, pixels, dimensions):
    """``dimensions`` are (Leica's number, size, length), fastest first. The pixels have 8 bits and may be too few."""
    described, stride = "", 1
    for number, size, length in dimensions:
        unit = "s" if number == 4 else "m"
        described += (
            f'<DimensionDescription DimID="{number}" NumberOfElements="{size}" Origin="0" Length="{length}" '
            f'Unit="{unit}" BitInc="0" BytesInc="{stride}"/>'
        )
        stride *= size
    channel = (
        '<ChannelDescription DataType="0" ChannelTag="0" Resolution="8" NameOfMeasuredQuantity="" Min="0" Max="255" '
        'Unit="" LUTName="Green" IsLUTInverted="0" BytesInc="0" BitInc="0"/>'
    )
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="project"><Data><Experiment/></Data><Children>'
        f'<Element Name="scan"><Data><Image><ImageDescription><Channels>{channel}</Channels>'
        f"<Dimensions>{described}</Dimensions></ImageDescription></Image></Data>"
        f'<Memory Size="{pixels.nbytes}" MemoryBlockID="MemBlock_1"/><Children/></Element>'
        "</Children></Element></LMSDataContainerHeader>"
    )
    path.write_bytes(
        struct.pack("<IIBI", 0x70, 5 + 2 * len(xml), 0x2A, len(xml))
        + xml.encode("utf-16-le")
        + struct.pack("<IIBQBI", 0x70, 34, 0x2A, pixels.nbytes, 0x2A, 10)
        + "MemBlock_1".encode("utf-16-le")
        + pixels.tobytes()
    )
    return path


def write_metaseries(path, frame, **properties):
    """Underscores within a name stand for hyphens."""
    named = {name if name[0] == "_" else name.replace("_", "-"): value for name, value in properties.items()}
    plane = "".join(f'<prop id="{name}" type="string" value="{value}"/>' for name, value in named.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    text = f"<MetaData><PlaneInfo>{plane}</PlaneInfo></MetaData>"
    tifffile.imwrite(path, frame, description=text, software="MetaSeries", metadata=None)
    return path
