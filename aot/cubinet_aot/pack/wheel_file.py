"""Writes a wheel whose bytes depend only on its contents."""

import base64
import hashlib
import io
import stat
from collections.abc import Mapping, Sequence
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from packaging.tags import Tag
from packaging.version import Version

GENERATOR = "Generator: cubinet"


def _record(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(data)}\n"


def wheel(
    package: str, version: Version, tag: Tag, metadata: Sequence[str], files: Mapping[str, bytes]
) -> tuple[str, bytes]:
    """Its file name and its bytes. `files` go inside `package`, which is also the distribution's name."""
    info = f"{package}-{version}.dist-info"
    headers = {
        "METADATA": ["Metadata-Version: 2.1", f"Name: {package.replace('_', '-')}", f"Version: {version}", *metadata],
        "WHEEL": ["Wheel-Version: 1.0", GENERATOR, "Root-Is-Purelib: false", f"Tag: {tag}"],
    }
    members = {f"{package}/{name}": files[name] for name in sorted(files)}
    members |= {f"{info}/{name}": "\n".join([*lines, ""]).encode() for name, lines in headers.items()}
    rows = [_record(name, data) for name, data in members.items()]
    members[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            member = ZipInfo(name)  # dated 1980
            member.external_attr = (stat.S_IFREG | 0o644) << 16
            archive.writestr(member, data, ZIP_DEFLATED)
    return f"{package}-{version}-{tag}.whl", buffer.getvalue()
