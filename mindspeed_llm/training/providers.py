"""The dataset providers that Megatron's `pretrain()` calls, and the validation that they define."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.datasets.utils import Split
from megatron.training import get_train_state

from mindspeed_llm import console
from mindspeed_llm.data.datasets import CorpusDataset, Passes, RecordWindows, WindowsBySet
from mindspeed_llm.data.mixing import Mix
from mindspeed_llm.data.parts import Parts, too_small_warning
from mindspeed_llm.data.samples import RowOrder, Rows
from mindspeed_llm.errors import UserError


def _reads_data() -> bool:
    # On every stage: a document mask needs the tokens in the middle of the pipeline too.
    return parallel_state.get_tensor_model_parallel_rank() == 0


def _start_passes_afresh(sets: Mapping[Split, Parts]) -> None:
    """A set is known by its place in a pass, and Megatron's loader would resume at a count of another batch size."""
    if sets:
        get_train_state().consumed_valid_samples = 0


class TrainingData:
    """Megatron's training set, with validation and test sets that do not depend on the layout.

    Args:
        held_out_samples: Every validation scores the same samples, at most this many; infinity for all. None keeps
            Megatron's way, in which each takes the next `--eval-iters` batches.
        extra_samples: What earlier steps took beyond today's batch size.
        sets: Where a split has several to report by name, with their tokens. Once built, the attribute counts samples.
    """

    is_distributed = True

    def __init__(
        self,
        run_config: Any,
        held_out_samples: float | None,
        extra_samples: int = 0,
        sets: Mapping[Split, Parts] | None = None,
    ) -> None:
        self._run, self._limit, self._extra_samples = run_config, held_out_samples, extra_samples
        self.sets = dict(sets or {})
        self._built: tuple[Any, Any, Any] | None = None
        self.has_validation = False

    @property
    def validation(self) -> Passes | None:
        return None if self._built is None else self._built[1]

    def __call__(self, sizes: tuple[int, int, int], vp_stage: int | None = None) -> tuple[Any, Any, Any]:
        if self._built is None:
            self._built = self._build(list(sizes))
        _start_passes_afresh(self.sets)
        return self._built

    def _build(self, sizes: list[Any]) -> tuple[Any, Any, Any]:
        sizes[0] += 0 if self._run.train.train_samples else self._extra_samples
        dataset_type, config, _ = self._run.data.builder_inputs()
        if self._limit is not None:
            config.drop_last_partial_validation_sequence = config.mock
            blends = [config.blend] * 3 if config.blend else config.blend_per_split or [None] * 3
            # None asks for one epoch, which a weighted blend does not have.
            sizes[1:] = [self._limit if config.mock or (blend and blend[1]) else None for blend in blends[1:]]
        # Only rank 0 fills Megatron's own cache, and not atomically. An empty path switches it off.
        config.index_folder, config.path_to_cache = config.path_to_cache, ""
        dataset_type = CorpusDataset if dataset_type is GPTDataset else dataset_type
        train, *held_out = BlendedMegatronDatasetBuilder(dataset_type, sizes, _reads_data, config).build()

        lengths = [0 if dataset is None else len(dataset) for dataset in (train, *held_out)]
        dist.broadcast_object_list(lengths, src=0)
        if lengths[0] < sizes[0]:
            raise UserError(
                f"the run needs {sizes[0]} samples, but a blend without weights gives one epoch: {lengths[0]}. "
                "Put a weight before each path of --data-path."
            )
        if config.mock:  # Megatron makes all three mock sets, whatever --split says.
            shares = parse_and_normalize_split(config.split)
            lengths = [length if share else 0 for length, share in zip(lengths, shares, strict=True)]
        counts = [int(min(length, self._limit or length)) for length in lengths[1:]]
        periods, validation = counts, self._run.validation
        places: list[np.ndarray | None] = [None, None]
        for number, split in enumerate((Split.valid, Split.test)):
            if split in self.sets:
                held_out[number] = self._by_set(split, held_out[number], counts[number], config.sequence_length)
                places[number] = own = self.sets[split].padded(validation.eval_micro_batch_size)
                counts[number] = len(own)
        if Split.valid in self.sets or 0 < lengths[1] < (self._limit or 0):  # Else the user has asked for so few.
            self._warn_if_few(lengths[1:2])
        if self._limit is not None:
            validation.eval_iters = math.ceil(max(counts) / validation.eval_global_batch_size)
            periods = [validation.eval_iters * validation.eval_global_batch_size] * 2
        elif not any(counts):
            validation.eval_iters = 0
        self.has_validation = counts[0] > 0 and validation.eval_iters > 0
        valid, test = (
            Passes(dataset, count, period, config.sequence_length, own) if count and dataset is not None else None
            for dataset, count, period, own in zip(held_out, counts, periods, places, strict=True)
        )
        return train, valid, test

    def _by_set(
        self, split: Split, windows: CorpusDataset | BlendedDataset | None, count: int, length: int
    ) -> WindowsBySet | None:
        grouped = None if windows is None else WindowsBySet(windows, count, self.sets[split], length)
        shared = [grouped.sets if grouped else self.sets[split]]
        dist.broadcast_object_list(shared, src=0)
        self.sets[split] = shared[0]
        return grouped

    def _warn_if_few(self, counts: list[int]) -> None:
        sets, cure = self.sets.get(Split.valid), "Hold out more text"
        if sets:
            counts, cure = sets.sizes, f"{cure}, or raise --eval-samples"
        if warning := too_small_warning(sets.names if sets else (), counts, "sequence(s)", cure):
            console.say(warning)


class EvaluationData:
    """Presents the records as a validation set, to be scored once."""

    is_distributed = True

    def __init__(self, run_config: Any, windows: RecordWindows) -> None:
        validation = run_config.validation
        self.sets = {Split.valid: windows.sets} if windows.sets else {}
        places = windows.sets.padded(validation.eval_micro_batch_size) if windows.sets else None
        count = len(windows if places is None else places)
        validation.eval_iters = math.ceil(count / validation.eval_global_batch_size)
        period = validation.eval_iters * validation.eval_global_batch_size
        self._passes = Passes(windows, count, period, run_config.model.transformer.max_seq_length_per_sample, places)

    def __call__(self, sizes: Any, vp_stage: int | None = None) -> tuple[None, Passes | None, None]:
        return None, self._passes if _reads_data() else None, None


class SampleData:
    """Fine-tuning rows, for every rank. A validation is a whole number of batches, as is an unmixed epoch."""

    is_distributed = True

    def __init__(
        self, run_config: Any, rows: Mapping[Split, Rows], *, shuffles: bool = True, tops_up: bool = False
    ) -> None:
        validation, batch, seed = run_config.validation, run_config.train.global_batch_size, run_config.rng.seed
        self.rows, held_out = rows, {split: each for split, each in rows.items() if split != Split.train}
        self.sets = {split: each.parts for split, each in held_out.items() if each.parts}
        places = {split: sets.padded(validation.eval_micro_batch_size) for split, sets in self.sets.items()}
        counts = {split: len(places.get(split, each)) for split, each in held_out.items()}
        validation.eval_iters = math.ceil(max(counts.values(), default=0) / validation.eval_global_batch_size)
        period = validation.eval_iters * validation.eval_global_batch_size
        self.orders = {
            split: RowOrder(split, counts[split], period, seed, places=places.get(split)) for split in counts
        }
        if (trained := rows.get(Split.train)) is not None:
            parts, period = trained.parts, math.ceil(len(trained) / batch) * batch
            mix = Mix(parts.sizes, parts.weights, seed, shuffles=shuffles) if parts and parts.weights else None
            self.orders[Split.train] = RowOrder(
                Split.train, len(trained), period, seed, shuffles=shuffles, tops_up=tops_up, mix=mix
            )
            # With no short batch at an epoch's end.
            self.stream = RowOrder(Split.train, len(trained), len(trained), seed, shuffles=shuffles, mix=mix)
        self.validation = self.orders.get(Split.valid)
        self.has_validation = self.validation is not None

    def __call__(self, sizes: Any, vp_stage: int | None = None) -> tuple[RowOrder | None, ...]:
        _start_passes_afresh(self.sets)
        return tuple(self.orders.get(split) for split in Split)
