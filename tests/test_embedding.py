import pytest
import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel import VocabParallelEmbedding

from tests.support.ranks import (
    assert_close,
    config,
    counting_collectives,
    from_all_ranks,
    my_shard,
    on_ranks,
    relative_error,
)

ROWS, WIDTH = 22, 16


def embedding(settings=None, **kwargs):
    return VocabParallelEmbedding(
        ROWS, WIDTH, init_method=torch.nn.init.normal_, config=config(**settings or {}), **kwargs
    )


@pytest.mark.parametrize(("tensor", "scatter"), [(1, False), (2, False), (2, True)])
def test_norm_then_multiplier_equal_plain_pytorch(tensor, scatter):
    def check():
        settings = {"embed_layernorm": True, "embedding_multiplier_scale": 2.5, "sequence_parallel": scatter}
        layer = embedding(settings, reduce_scatter_embeddings=scatter)
        table, gain, shift = (torch.randn(shape, requires_grad=True) for shape in ((ROWS, WIDTH), WIDTH, WIDTH))
        layer.load_state_dict({"weight": my_shard(table), "norm.weight": gain, "norm.bias": shift})
        ids, grad = torch.randint(ROWS, (3, 6)), torch.randn(3, 6, WIDTH)
        expected = F.layer_norm(F.embedding(ids, table), (WIDTH,), gain, shift) * 2.5
        expected.backward(grad)
        if scatter:
            expected, grad = my_shard(expected.transpose(0, 1)), my_shard(grad.transpose(0, 1))

        with counting_collectives() as collectives:
            output = layer(ids)
        output.backward(grad)
        assert len(collectives) == tensor - 1
        assert_close(output, expected)
        assert_close(layer.weight.grad, my_shard(table.grad))
        for parameter, reference in ((layer.norm.weight, gain), (layer.norm.bias, shift)):
            assert parameter.sequence_parallel == scatter
            assert_close(sum(from_all_ranks(parameter.grad)) if scatter else parameter.grad, reference.grad)

    on_ranks(check, tensor)


def test_a_borrowed_weight():
    def check():
        random_state = torch.get_rng_state()
        layer = embedding(skip_weight_param_allocation=True)
        assert layer.weight is None
        assert not list(layer.parameters())
        assert torch.equal(torch.get_rng_state(), random_state)
        assert layer.sharded_state_dict(metadata={}) == {}
        table, ids = torch.randn(ROWS, WIDTH), torch.randint(ROWS, (2, 5))
        assert_close(layer(ids, my_shard(table)), table[ids])
        assert_close(embedding()(ids, weight=my_shard(table)), table[ids])
        with pytest.raises(RuntimeError, match="pass it a weight"):
            layer(ids)
        with pytest.raises(RuntimeError, match=r"shape \(22, 16\), not \(11, 16\)"):
            layer(ids, table)

    on_ranks(check, 2)


def test_with_nothing_switched_on_it_is_only_a_lookup():
    def check():
        layer = embedding()
        assert list(layer.state_dict()) == ["weight"]
        output = layer(torch.tensor([[1]]))
        assert output.grad_fn.next_functions[-1][0].variable is layer.weight

    on_ranks(check)


def test_the_norm_is_checkpointed_as_a_replica():
    def check():
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group()}
        state = embedding({"embed_layernorm": True}).sharded_state_dict("word.", metadata=metadata)
        assert set(state) == {"word.weight", "word.norm.weight", "word.norm.bias"}
        assert state["word.norm.bias"].global_shape == (WIDTH,)
        assert state["word.norm.bias"].replica_id[1] == parallel_state.get_tensor_model_parallel_rank()

    on_ranks(check, 2)


@pytest.mark.parametrize("buffered", [False, True])
def test_a_common_tokens_gradient_is_accurate_in_bf16(buffered):
    def check():
        layer = embedding({"params_dtype": torch.bfloat16})
        if buffered:
            layer.weight.main_grad, layer.weight.grad_added_to_main_grad = torch.zeros(ROWS, WIDTH), False
        grad = torch.rand(1, 4096, WIDTH).bfloat16()
        layer(torch.full((1, 4096), 3)).backward(grad)
        total = layer.weight.grad.float() + (layer.weight.main_grad if buffered else 0)
        assert relative_error(total[3], grad.double().sum((0, 1))) < (1e-5 if buffered else 2**-8)

    on_ranks(check)
