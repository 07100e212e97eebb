"""What libvips does not tell of a file: PNG's chunks, AVIF's colour box and TIFF's fields."""

import shutil
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

COLOUR_CHUNKS = (b"cICP", b"mDCV", b"cLLI", b"sRGB", b"gAMA", b"cHRM")
"""Beside an ICC profile, these say which colours a PNG's numbers stand for."""

Chunks = dict[bytes, bytes]
"""The bodies of PNG chunks, by kind."""

_SRGB_CHROMATICITIES = (31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
# Code points of ITU-T H.273. 2 is "unspecified"; the video curves are shown as sRGB's.
_SRGB_PRIMARIES = (1, 2)
_SRGB_TRANSFERS = (1, 2, 4, 6, 13, 14, 15)
_HDR_TRANSFERS = (16, 18)


def png_chunk(kind: bytes, body: bytes) -> bytes:
    checksum = zlib.crc32(body, zlib.crc32(kind))
    return b"".join([len(body).to_bytes(4), kind, body, checksum.to_bytes(4)])


def png_tags(path: Path) -> Chunks:
    """The chunks before the pixels that tell of colour, resolution and animation."""
    with path.open("rb") as file:
        wanted = (*COLOUR_CHUNKS, b"pHYs", b"acTL")
        return {kind: file.read(size) for kind, size in _header_chunks(file) if kind in wanted}


def copy_png(source: BinaryIO, out: BinaryIO, added: Chunks, dropped: bytes | None) -> None:
    out.write(PNG_SIGNATURE)
    for kind, size in _header_chunks(source):
        if kind != dropped and kind not in added:
            out.write(png_chunk(kind, source.read(size)))
        if kind == b"IHDR":
            out.writelines(map(png_chunk, added, added.values()))
    shutil.copyfileobj(source, out)


def needs_chunks(colour: Chunks, has_profile: bool) -> bool:
    """Whether the picture would show other colours without its `colour` chunks."""
    if len(points := colour.get(b"cICP", b"")) == 4:
        primaries, transfer, _, full_range = points
        plain = primaries in _SRGB_PRIMARIES and transfer in _SRGB_TRANSFERS
        return transfer in _HDR_TRANSFERS or not full_range or not (plain or has_profile)
    if has_profile or b"sRGB" in colour:
        return False
    # Both chunks hold integers, in units of 1/100,000.
    gamma, corners = int.from_bytes(colour.get(b"gAMA", b"")), colour.get(b"cHRM", b"")
    found = (int.from_bytes(corners[start : start + 4]) for start in range(0, len(corners), 4))
    wide = any(abs(x - usual) > 1000 for x, usual in zip(found, _SRGB_CHROMATICITIES, strict=False))
    return wide or (gamma > 0 and abs(gamma - 45455) > 2000)


def avif_colour(path: Path) -> Chunks:
    """The main picture's code points, as the cICP chunk of its decoded RGB; none for sRGB."""
    meta = dict(_boxes(dict(_boxes(memoryview(path.read_bytes())))[b"meta"][4:]))
    main = int.from_bytes(meta[b"pitm"][4:])
    holders = dict(_boxes(meta[b"iprp"]))
    properties = dict(enumerate(_boxes(holders[b"ipco"]), 1))
    # A gain map or an alpha plane has properties of its own.
    for number in _properties_of(main, holders[b"ipma"]):
        kind, body = properties.get(number, (b"", b""))
        if kind == b"colr" and body[:4] == b"nclx":
            primaries, transfer = struct.unpack_from(">HH", body, 4)
            points = [1 if primaries == 2 else primaries, 13 if transfer == 2 else transfer, 0, 1]
            colour = {b"cICP": bytes(points)}
            return colour if needs_chunks(colour, has_profile=False) else {}
    return {}


def tiff_pictures(path: Path) -> list[int]:
    """The numbers of the pages that are neither previews nor masks."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        pages = (page.aspage() for page in tiff.pages)
        return [n for n, page in enumerate(pages) if not (page.is_reduced or page.is_mask)]


def tiff_band_is_alpha(path: Path, page: int) -> bool:
    """Of the band after the colours. Programs that leave it undeclared mean alpha."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        return tiff.pages[page].aspage().extrasamples != (tifffile.EXTRASAMPLE.UNSPECIFIED,)


def set_tiff_fields(path: Path, fields: dict[str, object]) -> None:
    import tifffile

    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name, value in fields.items():
            tiff.pages.first.tags[name].overwrite(value)


def _header_chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Kinds and sizes, with `file` at each chunk's body, and at last before the first IDAT."""
    position = len(PNG_SIGNATURE)
    while file.seek(position) and len(head := file.read(8)) == 8 and head[4:] != b"IDAT":
        size = int.from_bytes(head[:4])
        yield head[4:], size
        position += size + 12
    file.seek(position)


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The kinds and bodies of ISO base media boxes that follow one another."""
    while len(data) >= 8:
        size, start = int.from_bytes(data[:4]) or len(data), 8
        if size == 1:
            size, start = int.from_bytes(data[8:16]), 16
        yield bytes(data[4:8]), data[start:size]
        data = data[max(size, start) :]


def _properties_of(item: int, ipma: memoryview) -> list[int]:
    """Numbers from 1, each without its top bit, which marks it as essential."""
    id_size, size = (4 if ipma[0] else 2), (2 if ipma[3] & 1 else 1)
    entries = ipma[8:]
    while len(entries) > id_size:
        end = id_size + 1 + entries[id_size] * size
        if int.from_bytes(entries[:id_size]) == item:
            starts = range(id_size + 1, end, size)
            return [int.from_bytes(entries[n : n + size]) % 2 ** (8 * size - 1) for n in starts]
        entries = entries[end:]
    return []
