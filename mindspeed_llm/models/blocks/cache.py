"""One rank's keys, values and recurrent states while generating.

A pass over prompts leaves a `Prefill`. Its rows are then seated in the slots of a `KeyValueCache`, as often as a
prompt is continued. Each slot has its own position, and a layer with a window uses its columns as a ring.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.device.attention_rule import AttentionRule
from mindspeed_llm.device.cached_attention import Columns

_SEATED_AT_ONCE = 2**15  # Tokens. Each is copied on its way.


@dataclass
class _Layer:
    tensors: list[Tensor]  # Keys and values.
    window: int | None


def _reach(columns: int, window: int | None) -> int:
    return columns if window is None else min(columns, window + 1)


def _on_device(values: Sequence[int] | np.ndarray) -> Tensor:
    return device.current().upload(torch.from_numpy(np.asarray(values, np.int64)))


class Prefill:
    """What the layers hand over for prompts that lie end to end. Its tensors are [token, query group, width]."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = lengths
        self._kept: dict[int | None, Tensor] = {}
        self.layers: dict[int, _Layer] = {}
        self.states: dict[int, list[Tensor]] = {}  # Of each recurrent layer: [prompt, ...] tensors.

    def attend(self, layer_number: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> None:
        """Only keeps what later tokens will see, since prompts need ordinary attention."""
        if (window := rule.window) not in self._kept:
            ends = zip(itertools.accumulate(self._lengths), self._lengths, strict=True)
            spans = [np.arange(end - _reach(length, window), end) for end, length in ends]
            self._kept[window] = _on_device(np.concatenate(spans))
        self.layers[layer_number] = _Layer([each.index_select(0, self._kept[window]) for each in (key, value)], window)

    def places(self, prompts: Sequence[int], slots: Sequence[int], window: int | None) -> np.ndarray:
        """For those prompts' kept tokens: [(place here, slot, position), token]."""
        counts = [_reach(length, window) for length in self._lengths]
        ends, parts = list(itertools.accumulate(counts)), []
        for prompt, slot in zip(prompts, slots, strict=True):
            back = np.arange(-counts[prompt], 0)
            parts.append(np.stack([ends[prompt] + back, np.full_like(back, slot), self._lengths[prompt] + back]))
        return np.concatenate(parts, 1)

    @functools.cached_property
    def _in_rows(self) -> Tensor:
        longest = max(self._lengths)
        return _on_device(np.stack((np.arange(longest) >= longest - np.array(self._lengths)[:, None]).nonzero()))

    def in_rows(self, tokens: Tensor) -> Tensor:
        """From [token, ...] to [prompt, column, ...], with zeros on the left."""
        rows = tokens.new_zeros(len(self._lengths), max(self._lengths), *tokens.shape[1:])
        rows[*self._in_rows] = tokens[: sum(self._lengths)]
        return rows

    def in_tokens(self, rows: Tensor, count: int) -> Tensor:
        """The reverse, for [prompt, column, width]."""
        return F.pad(rows[*self._in_rows], (0, 0, 0, count - sum(self._lengths)))


class KeyValueCache:
    """Its tensors are [slot, query group, column, width]. They stay where they are, unless it grows."""

    def __init__(self, slots: int) -> None:
        self.slots, self.columns = slots, 0
        self.layers: dict[int, _Layer] = {}
        self.states: dict[int, list[Tensor]] = {}

    def bytes_up_to(self, columns: int) -> int:
        used = (each[:, :, :columns] for layer in self.layers.values() for each in layer.tensors)
        return sum(each.nbytes for each in itertools.chain(used, *self.states.values()))

    def grow_to(self, columns: int) -> None:
        """A ring that is still too small for its window has not gone round."""
        self.columns = columns
        for layer in self.layers.values():
            if more := _reach(columns, layer.window) - layer.tensors[0].size(2):
                layer.tensors = [F.pad(each, (0, 0, 0, more)) for each in layer.tensors]

    def seat(self, prefill: Prefill, prompts: Sequence[int], slots: Sequence[int], *, is_last: bool) -> None:
        """The last time, the prefill lets go of each layer as that is copied."""
        places: dict[int | None, Sequence[Tensor]] = {}
        for number in list(prefill.layers):
            given = prefill.layers.pop(number) if is_last else prefill.layers[number]
            size = _reach(self.columns, given.window)
            if number not in self.layers:  # Zeros, since a weight of 0 would not hide a NaN.
                tensors = [each.new_zeros(self.slots, each.size(1), size, each.size(2)) for each in given.tensors]
                self.layers[number] = _Layer(tensors, given.window)
            if given.window not in places:
                table = prefill.places(prompts, slots, given.window)
                table[2] %= size
                places[given.window] = _on_device(table).split(_SEATED_AT_ONCE, 1)
            for tokens, rows, columns in places[given.window]:
                for stored, each in zip(self.layers[number].tensors, given.tensors, strict=True):
                    stored.transpose(1, 2)[rows, columns] = each.index_select(0, tokens)
        if prefill.states:
            sources, targets = _on_device(np.array([prompts, slots]))
            for number, state in prefill.states.items():
                if number not in self.states:
                    self.states[number] = [each.new_zeros(self.slots, *each.shape[1:]) for each in state]
                for stored, each in zip(self.states[number], state, strict=True):
                    stored.index_copy_(0, targets, each.index_select(0, sources))

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int], columns: int) -> None:
        """Their first columns. A slot may be on both sides."""
        taken, given = _on_device(np.array([sources, targets]))
        used = (each[:, :, :columns] for layer in self.layers.values() for each in layer.tensors)
        for stored in itertools.chain(used, *self.states.values()):
            stored[given] = stored[taken]


class CacheStep:
    """One new token in each of a cache's first slots, at the given positions.

    Args:
        span: Above every position.
        is_even: Every position is just below that.
    """

    def __init__(self, cache: KeyValueCache, positions: Tensor, span: int, *, is_even: bool) -> None:
        self.whole, self._positions, self._span, self._is_even = cache, positions, span, is_even
        self._places: dict[tuple[int, int], tuple[Tensor, Columns]] = {}
        self.rows, self.columns = len(positions), cache.columns
        self._earlier = {number: [each[: self.rows] for each in state] for number, state in cache.states.items()}
        self.states = {number: list(state) for number, state in self._earlier.items()}

    def keep_states(self) -> None:
        """Recurrent layers replace theirs."""
        for number, state in self.states.items():
            for stored, each in zip(self._earlier[number], state, strict=True):
                if each is not stored:
                    stored.copy_(each)

    def attend(self, layer_number: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """For [token, head, width] tensors. Sequence parallelism adds tokens that belong to no row."""
        rows = self.rows
        output = self.step(layer_number, query[:rows].unflatten(1, (key.size(1), -1)), key[:rows], value[:rows], rule)
        return self.in_tokens(output.flatten(1)[:, None], len(query))

    def in_rows(self, tokens: Tensor) -> Tensor:
        return tokens[: self.rows, None]

    def in_tokens(self, rows: Tensor, count: int) -> Tensor:
        return rows[:, 0] if count == self.rows else F.pad(rows[:, 0], (0, 0, 0, count - self.rows))

    def step(self, layer_number: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """For [row, query group, head, width] queries, and one key and value for each group."""
        keys, values = self.whole.layers[layer_number].tensors
        _, groups, size, _ = keys.shape
        if (groups, size) not in self._places:
            firsts = torch.arange(0, self.rows * groups * size, size, device=keys.device).view(-1, groups)
            columns = Columns(self._positions, size, min(size, self._span), self._is_even)
            self._places[groups, size] = (firsts + self._positions[:, None] % size).flatten(), columns
        places, columns = self._places[groups, size]
        keys.flatten(0, 2).index_copy_(0, places, key.flatten(0, 1))
        values.flatten(0, 2).index_copy_(0, places, value.flatten(0, 1))
        return device.current().attend_to_cache(query, keys, values, columns, rule)
