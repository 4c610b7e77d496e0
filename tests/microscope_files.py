"""Writers of minimal CZI, LIF and DM files, independent of the libraries that read them."""

import struct

import numpy as np


def write_czi(path, subblocks, metadata=""):
    """Write (uint8 plane, start coordinate by axis) pairs. A 3D plane is blue, green, red."""

    def pack_segment(identifier, content):
        return struct.pack("<16sqq", identifier, len(content), len(content)) + content

    header_size, body, entries = 32 + 512, b"", []
    for plane, starts in subblocks:
        lengths = {"X": plane.shape[1], "Y": plane.shape[0]}
        dimensions = [
            struct.pack("<4siifi", axis.encode(), start, lengths.get(axis, 1), 0, 0)
            for axis, start in ({"X": 0, "Y": 0} | starts).items()
        ]
        pixel_type = 3 if plane.ndim == 3 else 0  # Bgr24 or Gray8
        position = header_size + len(body)
        entry = struct.pack("<2siqii6xi", b"DV", pixel_type, position, 0, 0, len(dimensions))
        entries.append(entry + b"".join(dimensions))
        content = struct.pack("<iiq", 0, 0, plane.size) + entries[-1].ljust(240, b"\0")
        body += pack_segment(b"ZISRAWSUBBLOCK", content + plane.tobytes())
    directory_position = header_size + len(body)
    directory = struct.pack("<i124x", len(entries)) + b"".join(entries)
    body += pack_segment(b"ZISRAWDIRECTORY", directory)
    header = struct.pack("<ii44xqq", 1, 0, directory_position, header_size + len(body))
    xml = f"<ImageDocument><Metadata>{metadata}</Metadata></ImageDocument>".encode()
    body += pack_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    path.write_bytes(pack_segment(b"ZISRAWFILE", header.ljust(512, b"\0")) + body)
    return path


# Leica's dimension identifier, and the step in metres or seconds. W is the emission wavelength.
LIF_DIMENSIONS = {
    "X": (1, 5e-7),
    "Y": (2, 5e-7),
    "Z": (3, 2e-6),
    "T": (4, 30),
    "W": (5, 1e-8),
    "M": (10, 1),
}


def write_lif(path, scenes, axes, attachment="", row_padding=0):
    """Write uint8 arrays. In `axes`, C is channels, and S a camera's blue, green and red."""

    def pack_text(content):
        return struct.pack("<BI", 0x2A, len(content)) + content.encode("utf-16-le")

    def pack_block(content):
        return struct.pack("<II", 0x70, len(content)) + content

    elements, blocks = "", b""
    for index, scene in enumerate(scenes):
        padding = [(0, row_padding * (axis == "X")) for axis in axes]
        stored = np.ascontiguousarray(np.pad(scene, padding))
        lengths = dict(zip(axes, scene.shape, strict=True))
        strides = dict(zip(axes, stored.strides, strict=True))
        channel_count = lengths.get("S", lengths.get("C", 1))
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="{(3 - n) * ("S" in axes)}" '
            f'Resolution="8" LUTName="{name}" BytesInc="{n * strides.get("C", 1)}" BitInc="0" '
            'Min="0" Max="255" NameOfMeasuredQuantity="" Unit="" IsLUTInverted="0"/>'
            for n, name in enumerate(("Blue", "Green", "Red")[:channel_count])
        )
        dimensions = "".join(
            f'<DimensionDescription DimID="{identifier}" NumberOfElements="{lengths[axis]}" '
            f'Length="{(lengths[axis] - 1) * step}" Unit="{"s" if axis == "T" else "m"}" '
            f'Origin="0" BytesInc="{strides[axis]}" BitInc="0"/>'
            for axis, (identifier, step) in LIF_DIMENSIONS.items()
            if axis in axes
        )
        elements += (
            f'<Element Name="Series{index}"><Data><Image><ImageDescription>'
            f"<Channels>{channels}</Channels><Dimensions>{dimensions}</Dimensions>"
            f"</ImageDescription>{attachment}</Image></Data>"
            f'<Memory Size="{stored.nbytes}" MemoryBlockID="MemBlock_{index}"/>'
            "<Children/></Element>"
        )
        description = struct.pack("<BQ", 0x2A, stored.nbytes) + pack_text(f"MemBlock_{index}")
        blocks += pack_block(description) + stored.tobytes()
    header = (
        '<LMSDataContainerHeader Version="2"><Element Name="a"><Data><Experiment/></Data>'
        f"<Children>{elements}</Children></Element></LMSDataContainerHeader>"
    )
    path.write_bytes(pack_block(pack_text(header)) + blocks)
    return path


def write_dm(path, data, steps, version=3):
    """Write a uint8 array as DM3 or DM4, given a (step, unit) pair for each axis."""
    integer = ">I" if version == 3 else ">Q"

    def pack_integers(*values):
        return b"".join(struct.pack(integer, value) for value in values)

    def pack_value(value):
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else [("", item) for item in value]
            return b"\0\0" + pack_integers(len(value)) + b"".join(pack_tag(*x) for x in items)
        if isinstance(value, np.ndarray):  # an array of bytes
            return b"%%%%" + pack_integers(3, 20, 10, value.size) + value.tobytes()
        if isinstance(value, str):  # an array of uint16
            return b"%%%%" + pack_integers(3, 20, 4, len(value)) + value.encode("utf-16-le")
        type_code, layout = (5, "<I") if isinstance(value, int) else (6, "<f")
        return b"%%%%" + pack_integers(1, type_code) + struct.pack(layout, value)

    def pack_tag(name, value):
        content = pack_value(value)
        header = struct.pack(">BH", 20 if isinstance(value, dict | list) else 21, len(name))
        size = pack_integers(len(content)) if version == 4 else b""
        return header + name.encode() + size + content

    dimensions = [{"Origin": 0.0, "Scale": float(step), "Units": unit} for step, unit in steps]
    image_data = {
        "Calibrations": {
            "Brightness": {"Origin": 0.0, "Scale": 1.0, "Units": "e"},
            "Dimension": dimensions[::-1],
        },
        "Data": data,
        "DataType": 6,
        "Dimensions": list(data.shape[::-1]),
    }
    root = pack_value({"ImageList": [{"ImageData": image_data, "ImageTags": {}, "Name": "scan"}]})
    path.write_bytes(struct.pack(">I", version) + pack_integers(len(root)) + b"\0\0\0\1" + root)
    return path
