"""A `.npy` file that is filled row by row, and knows which of its rows are whole."""

import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.progress import progress

FEATURES = "features.npy"
_CHECKSUM = np.dtype("<u4")


class CheckedRows:
    """A crash or a full disk can leave a file cut off, or with zeros in place of its content."""

    def __init__(self, folder: Path, count: int) -> None:
        self._path, self._checksums = folder / FEATURES, folder / "checksums"
        self._earlier_count = folder / "rows_done"
        self._count = count

    def lacking(self) -> list[int]:
        """The rows that were never written, or are no longer what was."""
        if (array := self._opened()) is None:
            return list(range(self._count))
        if not self._checksums.exists():
            self._adopt(array)
        content = self._checksums.read_bytes()
        stored = np.frombuffer(content, _CHECKSUM, len(content) // _CHECKSUM.itemsize)
        rows = progress(range(self._count), "Checking stored features")
        return [row for row in rows if row >= len(stored) or stored[row] != _checksum(array[row])]

    def write(self, start: int, rows: NDArray[Any]) -> None:
        shape = self._count, *rows.shape[1:]
        if (array := self._opened()) is None or array.shape != shape:
            self._checksums.write_bytes(b"")
            self._path.unlink(missing_ok=True)  # Another process may have it mapped.
            array = np.lib.format.open_memmap(self._path, "w+", rows.dtype, shape)
        # Written as a file: through the map, a full disk would kill the process with no message.
        _write_at(self._path, array.offset + start * rows[0].nbytes, rows)
        checksums = np.array([_checksum(row) for row in rows], _CHECKSUM)
        _write_at(self._checksums, start * _CHECKSUM.itemsize, checksums)

    def _opened(self) -> Any:
        try:
            array = np.load(self._path, mmap_mode="r")
        except (FileNotFoundError, ValueError, EOFError, SyntaxError, TokenError):
            return None
        return array if len(array) == self._count else None

    def _adopt(self, array: NDArray[np.float32]) -> None:
        """The first release kept only a count of its rows. Those that hold no hole are trusted."""
        text = self._earlier_count.read_bytes() if self._earlier_count.exists() else b""
        rows = array[: int(text) if text.isdigit() else 0]
        checksums = [_checksum(row) * (not _has_hole(row)) for row in rows]
        self._checksums.write_bytes(np.array(checksums, _CHECKSUM).tobytes())


def _checksum(row: NDArray[Any]) -> int:
    """Never 0, which is what a hole in the file of checksums reads as."""
    return zlib.crc32(row.tobytes()) or 1


def _has_hole(row: NDArray[np.float32]) -> bool:
    return bytes(min(row.nbytes, 512)) in row.tobytes()


def _write_at(path: Path, offset: int, values: NDArray[Any]) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(values.tobytes())
