"""Writes a directory as a tar archive that is split into parts. `run.py` reads them."""

import tarfile
from pathlib import Path

from offline.run import hash_file


class PartWriter:
    """A write-only stream that starts a new file in `directory` after every `part_bytes` bytes."""

    def __init__(self, directory: Path, part_bytes: int) -> None:
        self.directory, self.part_bytes = directory, part_bytes
        self.paths: list[Path] = []
        self._free_bytes = 0

    def write(self, data: bytes) -> None:
        while data:
            if not self._free_bytes:
                self.paths.append(self.directory / f"part-{len(self.paths):04d}")
                self._free_bytes = self.part_bytes
            with self.paths[-1].open("ab") as file:
                byte_count = file.write(data[: self._free_bytes])
            data, self._free_bytes = data[byte_count:], self._free_bytes - byte_count


def write_parts(content_directory: Path, output_directory: Path, part_bytes: int) -> dict[str, str]:
    """Returns the SHA-256 of each part by file name, in order. Symbolic links are stored as their targets."""
    writer = PartWriter(output_directory, part_bytes)
    # Images, wheels and weights barely compress.
    with tarfile.open(fileobj=writer, mode="w|", bufsize=1 << 20, dereference=True) as archive:
        archive.add(content_directory, ".")
    return {path.name: hash_file(path) for path in writer.paths}
