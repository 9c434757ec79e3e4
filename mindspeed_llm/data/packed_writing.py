"""Writing tokenised data as MindSpeed-LLM's files: Megatron's indexed format, in int32."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from mindspeed_llm.data.packed import IGNORED
from mindspeed_llm.data.samples import Samples, pack
from mindspeed_llm.data.tokens import TokenFile

type Row = Sequence[np.ndarray]  # A document for each file.


def write_rows(prefixes: Sequence[str], rows: Iterable[Row]) -> int:
    count = 0
    with contextlib.ExitStack() as files:
        builders = [IndexedDatasetBuilder(f"{prefix}.bin", np.int32) for prefix in prefixes]
        for builder in builders:
            files.callback(builder.data_file.close)
        for row in rows:
            count += 1
            for builder, values in zip(builders, row, strict=True):
                builder.add_item(torch.from_numpy(values.astype(np.int32)))
                builder.end_document()
        for builder, prefix in zip(builders, prefixes, strict=True):
            builder.finalize(f"{prefix}.idx")
    return count


def text_rows(file: TokenFile) -> Iterator[Row]:
    return ([file.tokens[start:stop]] for start, stop in itertools.pairwise(file.record_offsets()))


def sample_rows(samples: Samples) -> Iterator[Row]:
    """In the order of `packed.KEYS`."""
    for index in range(len(samples)):
        row = [values for ids, trained in samples[index] for values in (ids, np.where(trained, ids, IGNORED))]
        yield row if len(row) == 4 else [*row, np.ones_like(row[0])]


def pack_rows(samples: Samples, length: int, padding: int, *, numbered: bool) -> Iterator[Row]:
    """Each has `length` tokens, of which the last at least is padding."""
    for members in pack((samples.sizes() + 1).tolist(), length - 1):
        row, used = np.array([[padding], [IGNORED], [not numbered]]).repeat(length, 1), 0
        for number, index in enumerate(members, start=1):
            ((ids, trained),) = samples[index]
            row[:, used : used + len(ids)] = (
                ids,
                np.where(trained, ids, IGNORED),
                [number if numbered else 1] * len(ids),
            )
            used += len(ids)
        yield list(row)
