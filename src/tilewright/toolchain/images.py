"""Raw images of a microcontroller's flash, cut from an ELF file."""

from __future__ import annotations

import struct

from tilewright.hardware.target import Region

_LOADED = 1
_ERASED = b"\xff"


def raw_image(elf: bytes, region: Region) -> bytes:
    """What a programmer writes at the start of `region`. Empty if the program keeps nothing there."""
    if elf[:6] != b"\x7fELF\x01\x01":  # 32 bits, little-endian
        return b""
    table, entry_size, count = struct.unpack_from("<I10xHH", elf, 28)
    image = bytearray()
    for number in range(count):
        kind, offset, _, address, size = struct.unpack_from("<5I", elf, table + number * entry_size)
        start = address - region.origin
        if kind == _LOADED and size and 0 <= start < region.size:
            image = image.ljust(start + size, _ERASED)
            image[start : start + size] = elf[offset : offset + size]
    return bytes(image)
