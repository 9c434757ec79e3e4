"""Tokenising raw files once, into a cache keyed on their content and the settings."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder
from tqdm import tqdm

from mindspeed_llm.data.files import kind_of
from mindspeed_llm.data.manifest import FORMAT_VERSION, SUFFIXES, Manifest
from mindspeed_llm.data.recipes import SampleRecipe, TextRecipe
from mindspeed_llm.digests import full_digest
from mindspeed_llm.errors import UserError

type Recipe = TextRecipe | SampleRecipe


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mindspeed_llm"


def tokenise(paths: Sequence[Path], recipe: Recipe, folder: Path) -> str:
    """Join the files' records into one `.bin`/`.idx` pair, unless the cache has it. Returns its prefix."""
    contents = [[full_digest(path), kind_of(path)] for path in paths]
    key = hashlib.sha256(json.dumps([FORMAT_VERSION, contents, recipe.identity()]).encode()).hexdigest()
    prefix = str(folder / f"{recipe.kind}-{key[:32]}")
    if not _is_complete(prefix):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{prefix}.lock"):  # One rank does the work, and the others find it done.
                if not _is_complete(prefix):
                    _write(prefix, paths, recipe)
        except OSError as error:
            raise UserError(
                f"the token cache in {folder} cannot be written ({error}). Set --data-cache-path."
            ) from error
    return prefix


def _is_complete(prefix: str) -> bool:
    return all(os.path.isfile(prefix + suffix) for suffix in SUFFIXES)


def _write(prefix: str, paths: Sequence[Path], recipe: Recipe) -> None:
    manifest = Manifest(kind=recipe.kind, vocabulary=recipe.encoder.vocabulary_digest)
    partial = [Path(f"{prefix}{suffix}.{os.getpid()}.partial") for suffix in SUFFIXES]
    builder = IndexedDatasetBuilder(str(partial[0]), DType.optimal_dtype(recipe.encoder.vocab_size))
    try:
        with tqdm(desc="tokenising", unit=" tokens", unit_scale=True, disable=None, leave=False, delay=1) as progress:
            for ids, ends_document in recipe.sequences(paths, manifest):
                tokens = np.array(ids, dtype=np.int64)
                builder.add_item(torch.from_numpy(tokens))
                manifest.largest_id = int(tokens.max(initial=manifest.largest_id))
                progress.update(len(tokens))
                if ends_document:
                    builder.end_document()
        if not manifest.records:
            what = "text" if recipe.kind == "text" else "record with an answer"
            raise UserError(f"there is no {what} in {', '.join(map(str, paths))}. Give data that is not empty.")
        builder.finalize(str(partial[1]))
        manifest.write(partial[2])
        for source, suffix in zip(partial, SUFFIXES, strict=True):
            source.replace(prefix + suffix)
    finally:
        builder.data_file.close()
        for path in partial:
            path.unlink(missing_ok=True)
