"""Tokenising raw files once, into a cache keyed on their content and the settings."""

import contextlib
import glob
import hashlib
import json
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder
from tqdm import tqdm

from mindspeed_llm import digests
from mindspeed_llm.cluster.storage import sync
from mindspeed_llm.data.files import kind_of
from mindspeed_llm.data.manifest import FORMAT_VERSION, SUFFIXES, Manifest
from mindspeed_llm.data.packed import PackedRecipe
from mindspeed_llm.data.prompt_records import PromptRecipe
from mindspeed_llm.data.recipes import SampleRecipe, TextRecipe
from mindspeed_llm.errors import UserError

type Recipe = TextRecipe | SampleRecipe | PromptRecipe | PackedRecipe

_ABANDONED_SECONDS = 3600


def tokenise(paths: Sequence[Path], recipe: Recipe, folder: Path) -> str:
    """Join the files' records into one `.bin`/`.idx` pair, unless the cache has it. Returns its prefix."""
    contents = list(zip(digests.of_each(paths), map(kind_of, paths), strict=True))
    prefix = prefix_of(FORMAT_VERSION, contents, recipe, folder)
    with filling(folder, prefix, SUFFIXES) as partial:
        if partial:
            _write(partial, paths, recipe)
    return prefix


def prefix_of(version: int, contents: Sequence[tuple[str, str]], recipe: Recipe, folder: Path) -> str:
    key = hashlib.sha256(json.dumps([version, contents, recipe.identity()]).encode()).hexdigest()
    return str(folder / f"{recipe.kind}-{key[:32]}")


def arrays(folder: Path, name: str, count: int, build: Callable[[], Sequence[np.ndarray]]) -> list[np.ndarray]:
    """What `build` returns, mapped from the cache."""
    prefix, suffixes = str(folder / name), [f".{number}.npy" for number in range(count)]
    with filling(folder, prefix, suffixes) as partial:
        for path, array in zip(partial, build() if partial else (), strict=True):
            with path.open("wb") as file:
                np.save(file, array)
    return [np.load(prefix + suffix, mmap_mode="r") for suffix in suffixes]


@contextlib.contextmanager
def filling(folder: Path, prefix: str, suffixes: Sequence[str]) -> Iterator[list[Path]]:
    """Yields the files to write, or none if the entry is there. They get their names only when all are whole.

    One rank does the work, and the others find it done. Where locks do not reach, several write the same bytes.
    """
    final, own = [Path(prefix + suffix) for suffix in suffixes], uuid.uuid4().hex
    partial = [Path(f"{path}.{own}.partial") for path in final]
    try:
        with contextlib.ExitStack() as stack:
            if not all(map(Path.is_file, final)):
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(f"{prefix}.lock"))
            if all(map(Path.is_file, final)):
                yield []
                return
            _remove_abandoned(final)
            for path in partial:
                stack.callback(path.unlink, missing_ok=True)
            yield partial
            for source, target in zip(partial, final, strict=True):
                sync(source)
                source.replace(target)
    except OSError as error:
        raise UserError(f"the token cache in {folder} cannot be written ({error}). Set --data-cache-path.") from error


def _remove_abandoned(final: Sequence[Path]) -> None:
    """What a killed run left. A recent one may be that of a host which our lock does not reach."""
    for path in final:
        for each in path.parent.glob(f"{glob.escape(path.name)}.*.partial"):
            with contextlib.suppress(OSError):
                if time.time() - each.stat().st_mtime > _ABANDONED_SECONDS:
                    each.unlink()


def _write(partial: Sequence[Path], paths: Sequence[Path], recipe: Recipe) -> None:
    manifest = Manifest(kind=recipe.kind, vocabulary=recipe.encoder.vocabulary_digest)
    builder = IndexedDatasetBuilder(str(partial[0]), DType.optimal_dtype(recipe.encoder.vocab_size))
    sizes = [0] * len(paths)
    try:
        with tqdm(desc="tokenising", unit=" tokens", unit_scale=True, disable=None, leave=False, delay=1) as progress:
            for ids, ends_document, source in recipe.sequences(paths, manifest):
                tokens = np.array(ids, dtype=np.int32)
                sizes[source] += len(tokens)
                builder.add_item(torch.from_numpy(tokens))
                manifest.largest_id = int(tokens.max(initial=manifest.largest_id))
                progress.update(len(tokens))
                if ends_document:
                    builder.end_document()
        if not manifest.records:
            what = {"text": "text", "prompts": "prompt"}.get(recipe.kind, "record with an answer")
            named = ", ".join(map(str, paths[:5])) + (f" or {len(paths) - 5:,} more files" if paths[5:] else "")
            why = "".join(f" ({count:,} {each})" for each, count in list(manifest.remarks.items())[:3])
            raise UserError(f"there is no {what} in {named}{why}. Give data that is not empty.")
        if not isinstance(recipe, PackedRecipe):
            manifest.sources = [(path.name, size) for path, size in zip(paths, sizes, strict=True)]
        builder.finalize(str(partial[1]))
        manifest.write(partial[2])
    finally:
        builder.data_file.close()
