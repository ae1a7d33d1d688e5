"""The cache on disk, for what is slow to make: libraries, cubins and reference results."""

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from tir.errors import BuildError

NAME_LENGTH = 40  # of a file in the cache, in hexadecimal digits


def cache_folder() -> Path:
    folder = os.environ.get("TIR_CACHE_DIR") or platformdirs.user_cache_dir("tir-scheduler")
    return Path(folder).expanduser().absolute()


def cached(key: object, make: Callable[[Path], None]) -> Path:
    """The file that `make` writes, to a path in a folder of its own, for the `repr` of this key.

    It appears whole or not at all, however many processes make it.

    A file is named by a hash of its contents, and the key's entry holds that name. So a damaged
    file is noticed and made again; loading a truncated library would kill the process.
    """
    folder = cache_folder()
    entry = folder / f"{_digest(repr((key, _headers_digest())).encode())}.entry"
    if path := _intact_file(entry):
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=folder, prefix="building-") as work:
            made, new_entry = Path(work, "made"), Path(work, "entry")
            make(made)
            path = made.replace(folder / _name_by_contents(entry, made))
            new_entry.write_text(path.name, encoding="ascii")
            new_entry.replace(entry)
    except OSError as error:
        raise BuildError(
            f"the kernel cache {folder} cannot be written ({error.strerror});"
            " set $TIR_CACHE_DIR to a folder that can"
        ) from None
    return path


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:NAME_LENGTH]


@functools.cache
def _headers_digest() -> str:
    """Generated source includes the project's headers, so they are a part of every key."""
    headers = sorted(Path(__file__).parent.rglob("*.*h"))
    return _digest(b"".join(header.read_bytes() for header in headers))


def _name_by_contents(entry: Path, file: Path) -> str:
    """The name that a file must have in the cache.

    Damage changes it, as does the loss of the right to run the file.
    """
    is_executable = bool(file.stat().st_mode & stat.S_IXUSR)
    return _digest(f"{entry.name} {is_executable} ".encode() + file.read_bytes())


def _intact_file(entry: Path) -> Path | None:
    """The file that an entry of the cache names, unless either is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        name = entry.read_text(encoding="ascii")
        if name.isalnum() and _name_by_contents(entry, entry.with_name(name)) == name:
            return entry.with_name(name)
    return None
