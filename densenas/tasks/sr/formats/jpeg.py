"""Opening JPEG files so that damage is an error and a harmless oddity is not."""

import os
import re
from pathlib import Path

import pyvips

_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_SCAN, _JFIF = b"\xda", b"\xe0"
_SEQUENTIAL = (b"\xc0", b"\xc1")
_ALL_COEFFICIENTS = b"\x00\x3f\x00"


def open_jpeg(path: Path) -> pyvips.Image:
    """The main picture, whatever previews or gain maps follow it."""
    # To libjpeg, corrupt data is only a warning, and it reports no warning but the first.
    # So every warning must be fatal, and the causes of the harmless ones are removed beforehand.
    data = path.read_bytes()
    if (tidy := _tidied(data)) != data:
        return pyvips.Image.jpegload_buffer(tidy, fail_on="warning")
    source = pyvips.Source.new_from_file(os.fsencode(path))  # Unlike a buffer, it is not cached.
    return pyvips.Image.jpegload_source(source, fail_on="warning")


def _tidied(data: bytes) -> bytes:
    """Without padding between the header's segments, or odd values in fields that are unused."""
    segments = [data[:2]]
    position, sequential = 2, False
    while found := _SEGMENT.search(data, position):
        kind, position = found[1], found.start(2) + max(int.from_bytes(found[2]), 2)
        segment = data[found.start() : position]
        sequential |= kind in _SEQUENTIAL
        if kind == _JFIF and segment[4:9] == b"JFIF\0":
            segment = segment[:9] + b"\x01" + segment[10:]  # The major version.
        if kind == _SCAN:
            segment = segment[:-3] + _ALL_COEFFICIENTS if sequential else segment
            return b"".join([*segments, segment, data[position:]])
        segments.append(segment)
    return data
