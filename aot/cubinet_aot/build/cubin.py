"""Reads a cubin's own account of its target and of what its kernels use."""

import io
import struct
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

_SIZED, _FRAME_SIZE, _REGISTER_COUNT = 0x04, 0x11, 0x2F
_ARCH_SHIFT = {7: 0, 8: 8}  # by ELF ABI version: where the flags hold the architecture


class Cubin(NamedTuple):
    """The most that any of its kernels uses, for each thread. Spilled registers show as `stack` bytes."""

    capability: int
    registers: int
    stack: int


def inspect_cubin(data: bytes) -> Cubin:
    elf = ELFFile(io.BytesIO(data))
    section = elf.get_section_by_name(".nv.info")
    info, offset, most = section.data() if section else b"", 0, {_FRAME_SIZE: 0, _REGISTER_COUNT: 0}
    while offset < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, offset)
        if attribute in most:
            most[attribute] = max(most[attribute], struct.unpack_from("<I", info, offset + 8)[0])
        offset += 4 + (size if form == _SIZED else 0)
    capability = elf["e_flags"] >> _ARCH_SHIFT[elf["e_ident"]["EI_ABIVERSION"]] & 0xFF
    return Cubin(capability, most[_REGISTER_COUNT], most[_FRAME_SIZE])
