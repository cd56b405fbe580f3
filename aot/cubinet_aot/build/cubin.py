"""Reads a cubin's own account of its target and of what its kernels use."""

import io
import struct
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

# `.nv.info` is a list of attributes. A sized one is followed by a payload: here, a kernel's symbol and a value.
_HEADER = struct.Struct("<BBH")  # form, attribute, bytes of payload
_PAYLOAD = struct.Struct("<II")
_SIZED = 0x04
_FRAME_SIZE = 0x11
_REGISTER_COUNT = 0x2F
_ARCH_SHIFT = {7: 0, 8: 8}  # by ELF ABI version: where the flags hold the architecture


class Cubin(NamedTuple):
    """The most that any of its kernels uses, for each thread. Spilled registers show as `stack` bytes."""

    capability: int
    registers: int
    stack: int


def capability_of(arch: str) -> int:
    """90 for "sm_90a"."""
    return int(arch.removeprefix("sm_").rstrip("af"))


def inspect_cubin(data: bytes) -> Cubin:
    elf = ELFFile(io.BytesIO(data))
    section = elf.get_section_by_name(".nv.info")
    info = section.data() if section else b""
    most = {_FRAME_SIZE: 0, _REGISTER_COUNT: 0}
    offset = 0
    while offset < len(info):
        form, attribute, size = _HEADER.unpack_from(info, offset)
        offset += _HEADER.size
        if attribute in most:
            _, value = _PAYLOAD.unpack_from(info, offset)
            most[attribute] = max(most[attribute], value)
        if form == _SIZED:
            offset += size
    shift = _ARCH_SHIFT[elf["e_ident"]["EI_ABIVERSION"]]
    return Cubin(capability=(elf["e_flags"] >> shift) & 0xFF, registers=most[_REGISTER_COUNT], stack=most[_FRAME_SIZE])
