"""Telling files apart by their content."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_BLOCKS = 64
_BLOCK_BYTES = 64 * 1024


def full_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sampled_digest(paths: Iterable[Path]) -> str:
    """Digest the sizes and 4 MiB spread over each file, so that terabytes of tokens or weights cost no time.

    Checkpoints store this digest: changing how it is computed needs a new checkpoint format version.
    """
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(size.to_bytes(8, "little"))
        with path.open("rb") as file:
            if size <= _BLOCKS * _BLOCK_BYTES:
                digest.update(file.read())
                continue
            for block in range(_BLOCKS):
                file.seek(block * (size - _BLOCK_BYTES) // (_BLOCKS - 1))
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:32]
