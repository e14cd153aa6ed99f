"""The container: an uncompressed ZIP file with a JSON description and the bytes of arrays."""

import contextlib
import importlib
import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxhmm.optimizers.checkpoint import replacing

FORMAT, VERSION = "jaxhmm", 1
DESCRIPTION = "jaxhmm.json"
DESCRIPTION_SHARE = 32  # parsed JSON takes up to about this many times its size in memory
ZIP_SIGNATURE = b"PK\x03\x04"

Buffer = Callable[[int], bytes]
"""Reads the bytes of this number."""


class DamagedError(Exception):
    """What a file holds makes no sense."""


def write(path: Path, content: Any, buffers: Sequence[np.ndarray]) -> None:
    release = importlib.import_module("jaxhmm").__version__
    header = {"format": FORMAT, "version": VERSION, "written by": release}
    description = json.dumps(header | {"content": content}, allow_nan=False)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}.")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has no date, so the same fit gives the same bytes.
        archive.writestr(zipfile.ZipInfo(DESCRIPTION), description)
        for number, buffer in enumerate(buffers):
            archive.writestr(zipfile.ZipInfo(f"buffers/{number}"), buffer.data)


@contextlib.contextmanager
def opened(path: Path, max_bytes: int) -> Iterator[tuple[Any, Buffer]]:
    """A file's content and its buffers. A `DamagedError` in the block gets the file's name."""
    size = path.stat().st_size
    _check_size(f"{path} has", size, max_bytes)
    with path.open("rb") as file:
        if file.read(len(ZIP_SIGNATURE)) != ZIP_SIGNATURE:
            raise ValueError(f"{path} is no file that fit.save wrote.")
        try:
            with _as_damage(), zipfile.ZipFile(file) as archive:
                _check_members(path, archive, size, max_bytes)
                content = _content(path, json.loads(archive.read(DESCRIPTION)))
                yield content, lambda number: archive.read(f"buffers/{number:d}")
        except DamagedError as error:
            raise ValueError(f"{path} is cut short or damaged: {error}") from error


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    """The errors of the ZIP and JSON readers. `RuntimeError` covers nesting without end."""
    try:
        yield
    except (
        zipfile.BadZipFile,
        json.JSONDecodeError,
        UnicodeDecodeError,
        EOFError,
        OSError,
        RuntimeError,
    ) as error:
        raise DamagedError(error) from error


def _check_size(subject: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"{subject} {size:,} bytes, and the limit is {limit:,}. If you trust the file, raise "
            "max_bytes."
        )


def _check_members(path: Path, archive: zipfile.ZipFile, size: int, max_bytes: int) -> None:
    if DESCRIPTION not in archive.namelist():
        raise ValueError(f"{path} is a ZIP file, but none that fit.save wrote.")
    members = archive.infolist()
    unpacked = sum(member.file_size for member in members)
    # What a compressed member unpacks to is known only afterwards, whatever it declares.
    if unpacked > size or any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError(
            f"{path} is compressed, and would unpack to {unpacked:,} bytes. fit.save does not "
            f"compress, so the limit is the file's own {size:,}."
        )
    described = archive.getinfo(DESCRIPTION).file_size
    _check_size(f"The description in {path} has", described, max_bytes // DESCRIPTION_SHARE)


def _content(path: Path, description: Any) -> Any:
    if not isinstance(description, dict) or description.get("format") != FORMAT:
        raise ValueError(f"{path} is no file that fit.save wrote.")
    version = description.get("version")
    if not isinstance(version, int) or version < 1 or "content" not in description:
        raise DamagedError("it lacks a version or content.")
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, from jaxhmm "
            f"{description.get('written by')!s:.20}. This release reads up to version {VERSION}: "
            "upgrade jaxhmm."
        )
    return description["content"]
