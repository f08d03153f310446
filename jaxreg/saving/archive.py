"""A document as a ZIP archive: JSON, a .npy file for each array, and their checksums."""

import hashlib
import io
import json
import math
import zipfile
from collections.abc import Mapping
from itertools import repeat
from typing import Any, BinaryIO

import numpy as np

from jaxreg.errors import FormatError
from jaxreg.saving.records import Document, Record

VERSION = 3
"""The latest. A document names its own version if it needs more than the first."""

_MANIFEST, _CHECKSUMS = "jaxreg.json", "SHA256SUMS"
# Where a ZIP archive holds the name of its first member.
_FIRST_NAME = slice(30, 30 + len(_MANIFEST))
_ZIP_ERRORS = (zipfile.BadZipFile, EOFError, OSError, OverflowError, RuntimeError, ValueError)


def pack(document: Document) -> bytes:
    arrays: dict[str, bytes] = {}
    manifest = {"format": "jaxreg", "version": 1, **_to_json(document, "", arrays)}
    members = {_MANIFEST: json.dumps(manifest, indent=1).encode(), **arrays}
    members[_CHECKSUMS] = _checksums(members)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            # ZipInfo has a fixed date, so that the same model always makes the same bytes.
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def unpack(file: BinaryIO) -> Record:
    """The document in a file that is whole, unchanged and of a known version."""
    head = file.read(_FIRST_NAME.stop)
    size = file.seek(0, io.SEEK_END)
    try:
        with zipfile.ZipFile(file) as archive:
            is_ours = _MANIFEST in archive.namelist()
            members = _read_members(archive, size) if is_ours else {}
    except FormatError:
        raise
    except _ZIP_ERRORS:
        members = {}
    if not members:
        raise FormatError(_why_unreadable(head))
    stored = members.pop(_CHECKSUMS, None)
    manifest = Record(_parse(members[_MANIFEST]))
    manifest["format"].one_of(["jaxreg"])
    # Before the checksums, which a later version may compute in another way.
    if (version := manifest["version"].whole(least=1)) > VERSION:
        raise FormatError(
            f"it has format version {version}, and this release of jaxreg reads up to version "
            f"{VERSION}. Upgrade jaxreg"
        )
    if stored != _checksums(members):
        raise FormatError("it was changed after it was saved, as its checksums do not match")
    return Record(_from_json(manifest.value, members))


def _read_members(archive: zipfile.ZipFile, size: int) -> dict[str, bytes]:
    entries = archive.infolist()
    # With neither compression nor overlap, a small file cannot fill the memory.
    if any(e.compress_type for e in entries) or sum(e.compress_size for e in entries) > size:
        raise FormatError("it was repacked or damaged after it was saved")
    return {entry.filename: archive.read(entry) for entry in entries}


def _why_unreadable(head: bytes) -> str:
    if not head:
        return "it is empty"
    if b"PK\3\4".startswith(head[:4]) and _MANIFEST.encode().startswith(head[_FIRST_NAME]):
        return "it is truncated or damaged. Copy it again, or save the model again"
    if head.startswith(b"\x80"):
        return "it looks like a pickle, which jaxreg.load never opens, as a pickle can run code"
    return "it was not written by jaxreg.save"


def _checksums(members: Mapping[str, bytes]) -> bytes:
    lines = (f"{hashlib.sha256(members[name]).hexdigest()}  {name}\n" for name in sorted(members))
    return "".join(lines).encode()


def _parse(manifest: bytes) -> Any:
    try:
        return json.loads(manifest)
    except ValueError as error:
        raise FormatError(f"{_MANIFEST} is not JSON: {error}") from None


def _to_json(value: Any, place: str, arrays: dict[str, bytes]) -> Any:
    """Move arrays into ``arrays``, and spell out the numbers that JSON lacks."""
    # Here and below, map takes half the stack of a comprehension, and a long sum is a deep tree.
    if isinstance(value, dict):
        places = [f"{place}/{key}" for key in value]
        return dict(zip(value, map(_to_json, value.values(), places, repeat(arrays)), strict=True))
    if isinstance(value, list | tuple):
        places = [f"{place}/{i}" for i in range(len(value))]
        return list(map(_to_json, value, places, repeat(arrays)))
    if isinstance(value, np.ndarray):
        name, buffer = f"{place[1:]}.npy", io.BytesIO()
        np.save(buffer, value, allow_pickle=False)
        arrays[name] = buffer.getvalue()
        return {"$array": name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    return value


def _from_json(value: Any, members: dict[str, bytes]) -> Any:
    if isinstance(value, list):
        return list(map(_from_json, value, repeat(members)))
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        return _read_array(Record(value["$array"], "$array").text(), members)
    if "$float" in value:
        return float(Record(value["$float"], "$float").one_of(["nan", "inf", "-inf"]))
    return dict(zip(value, map(_from_json, value.values(), repeat(members)), strict=True))


def _read_array(name: str, members: dict[str, bytes]) -> np.ndarray:
    try:
        # Each member serves once, so that the arrays take no more memory than the file.
        array = np.lib.format.read_array(io.BytesIO(members.pop(name)), allow_pickle=False)
    except Exception:  # NumPy reads the header as a Python literal, and may raise anything.
        raise FormatError(f"{name!r} is missing, or is not an array of numbers") from None
    return np.asarray(array, array.dtype.newbyteorder("="))
