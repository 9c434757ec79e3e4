import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from mindspeed_llm import device
from mindspeed_llm.errors import UserError
from mindspeed_llm.layers import SegmentedColumnParallelLinear
from tests.support.ranks import assert_close, config, counting_collectives, my_shard, on_ranks, relative_error

WIDTH, ROWS, SEQUENCE, BATCH = 16, 128, 6, 3
LAYOUTS = [(1, False), (2, False), (2, True)]


def head(settings, cls=SegmentedColumnParallelLinear, width=WIDTH, rows=ROWS, **kwargs):
    return cls(width, rows, config=config(**settings), init_method=torch.nn.init.normal_, **{"bias": False} | kwargs)


def leaf(tensor, requires_grad=True):
    return tensor.detach().clone().requires_grad_(requires_grad)


@pytest.mark.parametrize(("tensor", "sequence_parallel"), LAYOUTS)
def test_logits_are_a_drop_in_for_megatrons(tensor, sequence_parallel):
    def check():
        settings = {"sequence_parallel": sequence_parallel}
        cases = itertools.product(
            [1, 3, 1000], ["none", "added", "returned"], [False, True], [False, True], [None, True]
        )
        for slices, bias, tied, frozen, gather in cases:
            options = {
                "bias": bias != "none",
                "skip_bias_add": bias == "returned",
                "skip_weight_param_allocation": tied,
            }
            theirs = head(settings, ColumnParallelLinear, **options)
            ours = head(settings | {"output_layer_slice_num": slices}, **options)
            if theirs.bias is not None:
                theirs.bias.data = my_shard(torch.randn(ROWS)).clone()
            ours.load_state_dict(theirs.state_dict())
            x, shared = torch.randn(SEQUENCE, BATCH, WIDTH), my_shard(torch.randn(ROWS, WIDTH))
            results = []
            for layer in (theirs, ours):
                weight = leaf(shared, not frozen) if tied else layer.weight.requires_grad_(not frozen)
                inputs = leaf(my_shard(x) if sequence_parallel else x)
                logits, returned_bias = layer(inputs, weight if tied else None, runtime_gather_output=gather)
                logits.backward(torch.linspace(-1, 1, logits.numel()).view_as(logits))
                results.append([logits, returned_bias, inputs.grad, weight.grad, getattr(layer.bias, "grad", None)])
            if frozen and bias == "added":  # Megatron forgets this gradient.
                grad = torch.linspace(-1, 1, logits.numel()).view_as(logits).sum((0, 1))
                results[0][-1] = my_shard(grad) if gather else grad
            assert_close(results[1], results[0])
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group()}
        assert ours.sharded_state_dict(metadata=metadata).keys() == theirs.sharded_state_dict(metadata=metadata).keys()

    on_ranks(check, tensor)


def reference_losses(x, weight, bias, labels, vocabulary, multiplier=1.0, cap=None):
    logits = F.linear(x, weight, bias)[..., :vocabulary] * multiplier
    logits = logits if cap is None else torch.tanh(logits / cap) * cap
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="none").view_as(labels)


@pytest.mark.parametrize(("tensor", "sequence_parallel"), LAYOUTS)
def test_fused_losses_equal_plain_pytorch(tensor, sequence_parallel):
    def check():
        # With 51 real rows, the second rank holds padding only.
        cases = itertools.product([None, 3], [ROWS, 101, 51], [(1.0, None), (0.7, 2.0)], [256, 0.002], [False, True])
        for slices, vocabulary, (multiplier, cap), memory, summed in cases:
            settings = {
                "sequence_parallel": sequence_parallel,
                "output_layer_slice_num": slices,
                "unpadded_vocab_size": vocabulary,
                "output_multiplier_scale": multiplier,
                "output_logit_softcapping": cap,
                "output_layer_memory_mib": memory,
            }
            layer = head(settings, bias=True)
            x, weight, bias = (
                leaf(torch.randn(shape) / 2) for shape in ((SEQUENCE, BATCH, WIDTH), (ROWS, WIDTH), ROWS)
            )
            layer.load_state_dict({"weight": my_shard(weight), "bias": my_shard(bias)})
            labels = torch.randint(vocabulary, (SEQUENCE, BATCH))
            labels[0] = torch.tensor([0, vocabulary - 1, -100])
            weights = torch.rand(SEQUENCE, BATCH) * (torch.rand(SEQUENCE, BATCH) > 0.3)
            expected = reference_losses(x, weight, bias, labels, vocabulary, multiplier, cap)
            (0.5 * (expected * weights).sum()).backward()

            inputs = leaf(my_shard(x) if sequence_parallel else x)
            if summed:
                total = layer.weighted_loss(inputs, labels, weights)
            else:
                losses = layer.token_losses(inputs, labels, mask=weights)
                assert_close(losses, expected * (weights != 0))
                total = (losses * weights).sum()
            (0.5 * total).backward()
            assert_close(total, (expected * weights).sum())
            assert_close(inputs.grad, my_shard(x.grad) if sequence_parallel else x.grad)
            assert_close([layer.weight.grad, layer.bias.grad], [my_shard(weight.grad), my_shard(bias.grad)])

    on_ranks(check, tensor)


def test_padded_rows_can_never_be_chosen():
    def check():
        layer = head({"unpadded_vocab_size": 101, "output_logit_softcapping": 3.0})
        logits, _ = layer(torch.randn(SEQUENCE, BATCH, WIDTH), runtime_gather_output=True)
        assert logits[..., :101].abs().max() <= 3
        assert (logits[..., 101:] == -math.inf).all()

    on_ranks(check, 2)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_slices_add_no_collectives(sequence_parallel):
    def check():
        labels = torch.randint(ROWS, (SEQUENCE, BATCH))
        for slices in (1, 7):
            layer = head({"sequence_parallel": sequence_parallel, "output_layer_slice_num": slices})
            x = leaf(torch.randn(SEQUENCE // (2 if sequence_parallel else 1), BATCH, WIDTH))
            with counting_collectives() as fused:
                layer.weighted_loss(x, labels, torch.ones(SEQUENCE, BATCH)).backward()
            with counting_collectives() as for_logits:
                layer(x)[0].sum().backward()
            # The statistics and the input's gradient; sequence parallelism also gathers the input.
            assert len(fused) == (3 if sequence_parallel else 2)
            assert len(for_logits) == (3 if sequence_parallel else 1)

    on_ranks(check, 2)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.elements = max([self.elements, *(item.numel() for item in tree_leaves(result) if torch.is_tensor(item))])
        return result


def test_the_full_logits_never_exist_and_masked_tokens_cost_nothing():
    def check():
        tokens, rows = 512, 1000
        layer = head({"output_layer_memory_mib": 0.25}, rows=rows)
        x, labels = leaf(torch.randn(tokens, 1, WIDTH)), torch.randint(rows, (tokens, 1))
        weights = (torch.arange(tokens) % 2).float()[:, None]
        in_place = {torch.ops.aten.addmm_: lambda total, a, b, **_: 2 * a[0] * a[1] * b[1]}
        for products, loss in (
            (3, lambda: layer.weighted_loss(x, labels, weights)),
            (4, lambda: layer.token_losses(x, labels, mask=weights).sum()),
        ):
            with LargestTensor() as largest, FlopCounterMode(display=False, custom_mapping=in_place) as flops:
                loss().backward()
            assert largest.elements * 4 <= 0.25 * 2**20
            assert flops.get_total_flops() == products * 2 * (tokens // 2) * WIDTH * rows

    on_ranks(check)


def test_with_every_token_masked_all_gradients_are_zero():
    def check():
        layer, x = head({}), leaf(torch.randn(SEQUENCE, BATCH, WIDTH))
        loss = layer.weighted_loss(x, torch.zeros(SEQUENCE, BATCH, dtype=torch.long), torch.zeros(SEQUENCE, BATCH))
        loss.backward()
        assert loss == 0
        assert not x.grad.any()
        assert not layer.weight.grad.any()

    on_ranks(check, 2)


def test_gradients_reach_main_grad_on_every_path():
    def check():
        x, labels, ones = (
            torch.randn(SEQUENCE, BATCH, WIDTH),
            torch.randint(ROWS, (SEQUENCE, BATCH)),
            torch.ones(SEQUENCE, BATCH),
        )
        paths = (
            lambda layer: F.cross_entropy(layer(x)[0].flatten(0, 1), labels.flatten(), reduction="sum"),
            lambda layer: layer.token_losses(x, labels).sum(),
            lambda layer: layer.weighted_loss(x, labels, ones),
            lambda layer: layer.weighted_loss(x, labels, ones, backward_scale=torch.tensor(4.0)),
        )
        for path, tied in itertools.product(paths, [False, True]):
            layer = head({"output_layer_slice_num": 3})
            weight, reference = layer.weight, leaf(layer.weight)
            weight.main_grad, weight.grad_added_to_main_grad, weight.zero_out_wgrad = (
                torch.ones(ROWS, WIDTH),
                False,
                tied,
            )
            (4 * path(layer)).backward()
            if tied or not weight.grad_added_to_main_grad:  # As Megatron's DDP hook does.
                weight.main_grad += weight.grad
            (4 * reference_losses(x, reference, None, labels, ROWS).sum()).backward()
            assert_close(weight.main_grad, 1 + reference.grad)

    on_ranks(check)


def test_misuse_is_an_error_not_a_wrong_gradient():
    def check():
        layer = head({"unpadded_vocab_size": 101})
        x, labels, ones = torch.randn(2, 1, WIDTH), torch.tensor([[1], [100]]), torch.ones(2, 1)
        with pytest.raises(RuntimeError, match="backward_scale"):
            (2 * layer.weighted_loss(x, labels, ones, backward_scale=torch.tensor(1.0))).backward()
        loss = layer.weighted_loss(x, labels, ones)
        loss.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="only once"):
            loss.backward()
        with pytest.raises(RuntimeError, match="outside the vocabulary"):
            layer.token_losses(x, labels + 1)
        with pytest.raises(RuntimeError, match="must have the shape"):
            layer.token_losses(x, labels.t())
        deferring = config()
        deferring.defer_embedding_wgrad_compute = True
        with pytest.raises(UserError, match="--defer-embedding-wgrad-compute"):
            SegmentedColumnParallelLinear(WIDTH, ROWS, config=deferring, init_method=torch.nn.init.normal_)

    on_ranks(check)


@pytest.mark.parametrize("products_in", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("chunks", [1, 12, 64])
def test_bf16_gradients_are_within_twice_plain_pytorchs_error(products_in, chunks):
    def check():
        # Both kinds of machine, whichever this one is.
        device.current().product_dtype = lambda dtype: products_in if dtype == torch.bfloat16 else dtype
        tokens, width, rows = 768, 64, 2000
        memory = tokens / chunks * rows * products_in.itemsize / 2**20
        settings = {"params_dtype": torch.bfloat16, "output_layer_memory_mib": memory, "output_layer_slice_num": 5}
        layer = head(settings, width=width, rows=rows)
        layer.weight.data *= 0.2
        x, labels = leaf(torch.randn(tokens, 1, width).bfloat16()), torch.randint(rows, (tokens, 1))
        layer.weighted_loss(x, labels, torch.full((tokens, 1), 1 / tokens)).backward()
        grads = {}
        for dtype in (torch.float32, torch.bfloat16):
            pair = leaf(x.to(dtype)), leaf(layer.weight.to(dtype))
            grads[dtype] = torch.autograd.grad(reference_losses(*pair, None, labels, rows).mean(), pair)
        for ours, exact, plain in zip((x.grad, layer.weight.grad), *grads.values(), strict=True):
            assert relative_error(ours, exact) <= 2 * relative_error(plain, exact)

    on_ranks(check)


def test_a_gpt_model_gets_the_head_only_when_asked():
    def check():
        def model(**settings):
            spec = get_gpt_layer_local_spec()
            return GPTModel(config(**settings), spec, ROWS, SEQUENCE, share_embeddings_and_output_weights=True)

        stock, segmented = model(), model(output_layer_slice_num=3)
        assert type(stock.output_layer) is ColumnParallelLinear
        segmented.load_state_dict(stock.state_dict())
        segmented.compute_language_model_loss = None  # The path through the logits would call it.
        tokens, labels = torch.randint(ROWS, (2, BATCH, SEQUENCE))
        results = []
        for each in (stock, segmented):
            losses = each(tokens, torch.arange(SEQUENCE).expand(BATCH, -1), None, labels=labels)
            losses.mean().backward()
            results.append([losses, *(parameter.grad for parameter in each.parameters())])
        assert_close(results[1], results[0])

    on_ranks(check, 2)
