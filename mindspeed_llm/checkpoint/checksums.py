"""The size and digest of each file in a checkpoint, by which damage is found and named."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mindspeed_llm import digests, sharing
from mindspeed_llm.errors import UserError

FILE = "checksums.json"
FORMAT_VERSION = 1


def entry_of(path: Path) -> dict[str, Any]:
    return {"bytes": path.stat().st_size, "sha256": digests.full_digest(path)}


def write(folder: Path, entries: Mapping[str, Any]) -> None:
    content = {"format_version": FORMAT_VERSION, "files": entries}
    (folder / FILE).write_text(json.dumps(content, indent=1, sort_keys=True))


def damage_in(folder: Path, *, reads_shards: bool = False, remembers: bool = False) -> str | None:
    """Without `reads_shards`, those are checked only by their size. Ranks that see the same files share the work."""
    problem, expected = sharing.once_per_host(f"listing of {folder.absolute()}", lambda: _listed(folder, reads_shards))
    if problem or not expected:
        return problem
    try:
        paths = [folder / name for name in expected]
        found = digests.of_each(paths, in_blocks=False, remembers=remembers, are_expected=True)
    except UserError as error:
        return str(error).partition(". ")[0]
    changed = (name for name, digest in zip(expected, found, strict=True) if digest != expected[name])
    return next((f"{name} has changed since it was saved" for name in changed), None)


def _listed(folder: Path, reads_shards: bool) -> tuple[str | None, dict[str, str]]:
    """What is wrong with the files' sizes, and the digests to compare."""
    if not (folder / FILE).exists():  # From an earlier release, or from stock Megatron.
        has_weights = any(folder.glob("*.distcp")) or any(folder.glob("mp_rank_*"))
        return None if has_weights else "its shards are missing", {}
    name, expected = FILE, {}
    try:
        for name, entry in sorted(json.loads((folder / FILE).read_bytes())["files"].items()):
            if not (path := folder / name).is_file():
                return f"{name} is missing", {}
            if (size := path.stat().st_size) != entry["bytes"]:
                return f"{name} has {size:,} bytes, and had {entry['bytes']:,}", {}
            if reads_shards or not (name.endswith((".distcp", ".safetensors")) or name.startswith("mp_rank_")):
                expected[name] = entry["sha256"]
    except OSError as error:
        return f"{name} cannot be read ({error.strerror})", {}
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{FILE} is garbled", {}
    return None, expected
