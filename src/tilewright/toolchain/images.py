"""Raw images of a microcontroller's flash, cut from an ELF file."""

from __future__ import annotations

import io

from tilewright.hardware.target import AddressRange

_ERASED = b"\xff"


def raw_image(elf: bytes, region: AddressRange) -> bytes:
    """What a programmer writes at the start of `region`. Empty if the program keeps nothing there."""
    from elftools.elf.elffile import ELFFile

    image = bytearray()
    for segment in ELFFile(io.BytesIO(elf)).iter_segments("PT_LOAD"):
        start, contents = segment["p_paddr"] - region.origin, segment.data()
        if contents and 0 <= start < region.size:
            image = image.ljust(start + len(contents), _ERASED)
            image[start : start + len(contents)] = contents
    return bytes(image)
