"""Tokenising raw files once, into a cache keyed on their content and the settings."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder
from tqdm import tqdm

from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.readers import Piece, is_json, read_pieces
from mindspeed_llm.digests import full_digest
from mindspeed_llm.errors import UserError

FORMAT_VERSION = 1

_BATCH_CHARACTERS = 1_000_000


@dataclass
class Manifest:
    """Written last, so an entry that has one is complete."""

    format_version: int = FORMAT_VERSION
    records: int = 0
    empty_records: int = 0
    largest_id: int = 0


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mindspeed_llm"


def _manifest_path(prefix: str) -> Path:
    return Path(f"{prefix}.text.json")


def is_cached_text(prefix: str) -> bool:
    return _manifest_path(prefix).is_file()


def tokenise(
    paths: Sequence[Path], encoder: Encoder, *, json_keys: Sequence[str], append_eod: bool, folder: Path
) -> tuple[str, Manifest]:
    """Join the files' records into one `.bin`/`.idx` pair, unless the cache has it. Returns its prefix."""
    if append_eod and encoder.eod is None:
        raise UserError("the tokenizer has no end-of-text token to put between records. Set its eos_token.")
    eod = encoder.eod if append_eod else None
    contents = [[full_digest(path), list(json_keys) if is_json(path) else None] for path in paths]
    key = hashlib.sha256(json.dumps([FORMAT_VERSION, contents, encoder.identity(), eod]).encode()).hexdigest()
    prefix = str(folder / f"text-{key[:32]}")
    if not _is_complete(prefix):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{prefix}.lock"):  # One rank does the work, and the others find it done.
                if not _is_complete(prefix):
                    _write(prefix, paths, encoder, json_keys, eod)
        except OSError as error:
            raise UserError(
                f"the token cache in {folder} cannot be written ({error}). Set --data-cache-path."
            ) from error
    return prefix, Manifest(**json.loads(_manifest_path(prefix).read_text()))


def _is_complete(prefix: str) -> bool:
    return is_cached_text(prefix) and all(os.path.isfile(prefix + suffix) for suffix in (".bin", ".idx"))


def _batches(paths: Sequence[Path], json_keys: Sequence[str], manifest: Manifest) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for path in paths:
        for piece in read_pieces(path, json_keys):
            if piece.starts_record and piece.ends_record and not piece.text.strip():
                manifest.empty_records += 1
                continue
            batch.append(piece)
            characters += len(piece.text)
            if characters >= _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
    if batch:
        yield batch


def _write(prefix: str, paths: Sequence[Path], encoder: Encoder, json_keys: Sequence[str], eod: int | None) -> None:
    manifest = Manifest()
    final = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx"), _manifest_path(prefix)]
    partial = [path.with_name(f"{path.name}.{os.getpid()}.partial") for path in final]
    builder = IndexedDatasetBuilder(str(partial[0]), DType.optimal_dtype(encoder.vocab_size))
    try:
        with tqdm(desc="tokenising", unit=" tokens", unit_scale=True, disable=None, leave=False, delay=1) as progress:
            for batch in _batches(paths, json_keys, manifest):
                for piece, ids in zip(batch, encoder.encode(batch), strict=True):
                    tokens = np.array([*ids, eod] if piece.ends_record and eod is not None else ids, dtype=np.int64)
                    builder.add_item(torch.from_numpy(tokens))
                    manifest.largest_id = int(tokens.max(initial=manifest.largest_id))
                    progress.update(len(tokens))
                    if piece.ends_record:
                        builder.end_document()
                        manifest.records += 1
        if not manifest.records:
            raise UserError(f"there is no text in {', '.join(map(str, paths))}. Give a corpus that is not empty.")
        builder.finalize(str(partial[1]))
        partial[2].write_text(json.dumps(asdict(manifest)))
        for source, target in zip(partial, final, strict=True):
            source.replace(target)
    finally:
        builder.data_file.close()
        for path in partial:
            path.unlink(missing_ok=True)
