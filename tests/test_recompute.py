import gc
import random
import weakref
from collections import namedtuple

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel.random import is_checkpointing
from torch.utils._pytree import tree_leaves, tree_map_only

from mindspeed_llm.layers import get_actual_seq_len_list, set_actual_seq_len_list
from tests.support.ranks import assert_close, on_ranks

Pair = namedtuple("Pair", "left right")


def checkpoint(function, *args):
    return tensor_parallel.checkpoint(function, False, *args)


def random_tree(generator, depth, pool):
    if depth == 0 or generator.random() < 0.4:
        return generator.choice([*pool, *pool, None, 3, 0.5, "text", torch.tensor([True]), torch.arange(2)])
    children = [random_tree(generator, depth - 1, pool) for _ in range(generator.randint(0, 3))]
    kind = generator.choice([list, tuple, dict, Pair])
    if kind is dict:
        return {f"key{9 - index}": child for index, child in enumerate(children)}
    return Pair(children, None) if kind is Pair else kind(children)


def test_any_nesting_of_arguments_gives_the_gradients_of_a_plain_call():
    def check():
        for seed in range(150):
            generator = random.Random(seed)
            pool = [torch.randn(3, requires_grad=index != 0) for index in range(4)]
            weight = torch.randn(3, requires_grad=True)
            args = [random_tree(generator, 3, pool) for _ in range(generator.randint(0, 4))]
            shapes = []

            def function(*args, weight=weight, shapes=shapes):
                shapes.append(repr(tree_map_only(torch.Tensor, torch.Tensor.tolist, args)))
                floats = [item for item in tree_leaves(args) if torch.is_tensor(item) and item.is_floating_point()]
                return sum(((item * (index + 1)).sin() for index, item in enumerate(floats)), weight) * weight

            results = []
            for call in (function, lambda *args: checkpoint(function, *args)):
                output = call(*args)
                output.sum().backward()
                results.append([output, *(tensor.grad for tensor in (weight, *pool))])
                for tensor in (weight, *pool):
                    tensor.grad = None
            assert_close(*results)
            assert shapes == [shapes[0]] * 3

    on_ranks(check)


def test_arguments_after_a_list_keep_their_own_gradients():
    def check():
        x, a, b = (torch.ones(2, requires_grad=True) for _ in range(3))
        m = torch.ones(2)
        checkpoint(lambda x, masks, a, b, m: x * masks[1] + 2 * a + 3 * b * m, x, [m, m], a, b, m).sum().backward()
        assert [tensor.grad[0] for tensor in (x, a, b)] == [1, 2, 3]

    on_ranks(check)


def test_nested_results_and_regions_with_nothing_to_train():
    def check():
        x = torch.ones(2, requires_grad=True)
        result = checkpoint(lambda x: {"parts": [x * 2, x * 3], "count": 2, "none": None}, x)
        assert (result["count"], result["none"]) == (2, None)
        sum(result["parts"]).sum().backward()
        (checkpoint(lambda frozen: frozen * 2, torch.ones(2)) * x).sum().backward()
        assert x.grad.tolist() == [7, 7]

    on_ranks(check)


def test_each_micro_batch_is_recomputed_with_its_own_packed_lengths():
    def check():
        def scale_by_length(x):
            return x * get_actual_seq_len_list()[0]

        lengths, inputs, outputs = [0], [], []
        set_actual_seq_len_list(lengths)
        for length in (3, 5):
            lengths[0] = length
            inputs.append(torch.ones(1, requires_grad=True))
            outputs.append(checkpoint(scale_by_length, inputs[-1]))
        lengths[0] = 11
        for output in outputs:
            output.backward()
            assert get_actual_seq_len_list() is lengths
        assert [x.grad.item() for x in inputs] == [3, 5]

    on_ranks(check)


@pytest.mark.parametrize("failing_call", [1, 2], ids=["forward", "recomputation"])
def test_an_exception_leaves_no_state_behind(failing_call):
    def check():
        calls = []

        def function(x):
            calls.append(is_checkpointing())
            set_actual_seq_len_list([99])
            if len(calls) == failing_call:
                raise KeyError("inside")
            return x * 2

        set_actual_seq_len_list([4])
        with pytest.raises(KeyError, match="inside"):
            checkpoint(function, torch.ones(1, requires_grad=True)).backward()
        assert calls == [True] * failing_call
        assert not is_checkpointing()
        assert get_actual_seq_len_list() == [4]
        assert torch.is_grad_enabled()

    on_ranks(check)


@pytest.mark.parametrize("runs_backward", [True, False])
def test_nothing_waits_for_the_garbage_collector(runs_backward):
    def check():
        gc.disable()
        seen = []

        def function(x, masks):
            output = x * masks[0]
            seen.extend(weakref.ref(tensor) for tensor in (x, masks[0], output))
            return output

        output = checkpoint(function, torch.ones(2, requires_grad=True) * 2, [torch.ones(2)])
        if runs_backward:
            output.sum().backward()
        del output
        assert [reference() for reference in seen] == [None] * (6 if runs_backward else 3)

    on_ranks(check)
