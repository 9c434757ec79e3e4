"""Our Triton kernels against the textbook formulas in fp64: interpreted, or on a GPU with TEST_ACCELERATOR=cuda."""

import contextlib
import itertools
import math
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from mindspeed_llm.device import cuda, noise, remainders
from mindspeed_llm.device.adamw import Buffers, Hyperparameters
from mindspeed_llm.device.attention_rule import AttentionRule
from mindspeed_llm.device.cached_attention import Columns
from mindspeed_llm.device.cuda import DEVICE as GPU
from mindspeed_llm.device.qkv import Angles, HeadNorms
from mindspeed_llm.device.routing import Groups
from tests import cuda_launches
from tests.cuda_worker import ON_GPU, Worker, unchecked_kernels

HERE = torch.device("cuda" if ON_GPU else "cpu")
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
every_dtype = pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=["fp32", "bf16", "fp16"])
half_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])


def prepare_the_gpu():
    torch.use_deterministic_algorithms(True, warn_only=True)  # So new tensors hold NaN wherever no kernel writes.


def prepare_the_interpreter():
    from tests import cuda_interpreter

    prepare_the_gpu()
    cuda_interpreter.harden()
    cuda._capability = lambda: (9, 0)


@contextlib.contextmanager
def noting_launches():
    from triton.runtime.jit import KernelInterface

    def noted(kernel, grid):
        launched.add(kernel.__name__)
        return launcher(kernel, grid)

    launched, launcher = set(), KernelInterface.__getitem__
    torch.manual_seed(0)
    with mock.patch.object(KernelInterface, "__getitem__", noted):
        yield launched


INTERPRETER = Worker(prepare_the_interpreter, noting_launches, TRITON_INTERPRET="1")
WORKER = Worker(prepare_the_gpu, noting_launches, TRITON_INTERPRET="0") if ON_GPU else INTERPRETER


@pytest.fixture(scope="module", autouse=True)
def _closing_the_worker():
    yield
    WORKER.close()
    INTERPRETER.close()


def random(*shape, dtype=FP32, strided=False):
    """If `strided`, it is every other element of a larger tensor, and not aligned."""
    if strided:
        return torch.randn(*shape, 2).to(HERE, dtype)[..., 1]
    return torch.randn(shape).to(HERE, dtype)


def exact(tensor):
    return None if tensor is None else tensor.detach().to("cpu", torch.float64, copy=True)


def assert_rounds_to(actual, expected):
    """Within 1e-5, and in 16 bits within what rounding to nearest adds to that."""
    rounding = 0 if actual.dtype == FP32 else torch.finfo(actual.dtype).eps / 2
    assert_close(exact(actual), expected.detach(), rtol=1e-5 + rounding, atol=1e-5)


def compare(fused, plain, inputs, wanted=None, used=None, strided=False):
    """Each returns a sequence. `wanted` numbers the inputs that need a gradient, `used` the outputs that get one."""
    references = [exact(each) for each in inputs]
    wanted = [number for number in wanted or range(len(inputs)) if inputs[number] is not None]
    leaves = [[each[number].requires_grad_() for number in wanted] for each in (inputs, references)]
    actual, expected = fused(*inputs), plain(*references)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == inputs[0].dtype
        assert_rounds_to(ours, theirs)
    actual, expected = ([each[number] for number in used or range(len(each))] for each in (actual, expected))
    given = [random(*each.shape, dtype=each.dtype, strided=strided) for each in actual]
    # A weight's gradient would grow with the rows, and with it the error of summing it in fp32.
    given = [each.div_(math.sqrt(max(1, each.shape[:-1].numel() / 16))) for each in given]
    pairs = [(each, exact(grad)) for each, grad in zip(expected, given, strict=True) if each.requires_grad]
    outputs, grads = zip(*pairs, strict=True)
    expected_grads = torch.autograd.grad(outputs, leaves[1], grads, materialize_grads=True)
    for ours, theirs in zip(torch.autograd.grad(actual, leaves[0], given), expected_grads, strict=True):
        assert_rounds_to(ours, theirs)
    for tensor, reference in zip(inputs, references, strict=True):
        assert tensor is None or exact(tensor).equal(reference), "an input has changed"


def plain_norm(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def plain_swiglu(both):
    gate, up = both.chunk(2, -1)
    return gate / (1 + (-gate).exp()) * up


def plain_rotary(x, cos, sin, interleaved):
    if interleaved:
        return x * exact(cos) + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * exact(sin)
    first, second = x.chunk(2, -1)
    return x * exact(cos) + torch.cat([-second, first], -1) * exact(sin)


def tables(length, width, dtype, interleaved=False, strided=False, batch=1):
    angles = 3 * torch.randn(length, batch, 1, width // 2)
    angles = angles.repeat_interleave(2, 3) if interleaved else angles.repeat(1, 1, 1, 2)
    return [random(*angles.shape, dtype=dtype, strided=strided).copy_(each) for each in (angles.cos(), angles.sin())]


def check_norm(shape, dtype, has_branch=True, weight_dtype=None, strided=False, eps=0.1, **options):
    def plain(x, branch, weight):
        total = x if branch is None else x + branch
        total = total + (total.to(dtype) - total).detach()  # The residual stream is kept in `dtype`.
        return plain_norm(total, weight, eps), total

    x, branch = (random(*shape, dtype=dtype, strided=strided) for _ in range(2))
    inputs = x, branch if has_branch else None, random(shape[-1], dtype=weight_dtype or dtype, strided=strided)
    compare(lambda *given: GPU.add_rms_norm(*given, eps), plain, inputs, strided=strided, **options)


NORM_KERNELS = "_add_rms_norm", "_add_rms_norm_backward"


@every_dtype
@pytest.mark.parametrize("has_branch", [False, True])
@WORKER.runs(*NORM_KERNELS)
def test_norm(dtype, has_branch):
    check_norm((3, 2, 200), dtype, has_branch)


@pytest.mark.parametrize(
    "case",
    [
        {"shape": (1, 1)},
        {"shape": (1, 1, 64), "eps": 0},
        {"shape": (2, 16384), "dtype": BF16},
        {"shape": (2, 8192)},
        {"shape": (2, 5000)},
        {"shape": (259, 24)},
        {"strided": True},
        {"strided": True, "has_branch": False},
        {"dtype": BF16, "weight_dtype": FP32},
        *({"wanted": wanted} for wanted in ([0], [1], [2], [0, 1])),
        *({"used": [used], "has_branch": has_branch} for used in (0, 1) for has_branch in (False, True)),
    ],
    ids=str,
)
@WORKER.runs(*NORM_KERNELS)
def test_norm_in_awkward_cases(case):
    check_norm(**{"shape": (3, 2, 40), "dtype": FP32} | case)


@WORKER.runs()
def test_norm_leaves_to_torch_what_its_kernel_would_misread():
    check_norm((2, 8193), FP32)
    plain = lambda x, branch, weight: (plain_norm(x + branch, weight, 0.1), x + branch)  # noqa: E731
    compare(lambda *given: GPU.add_rms_norm(*given, 0.1), plain, (random(3, 2, 40), random(40), random(40)))
    assert GPU.add_rms_norm(random(0, 40), random(0, 40), random(40), 0.1)[0].shape == (0, 40)
    with pytest.raises(RuntimeError):
        GPU.add_rms_norm(random(3, 40), None, random(20), 0.1)


def check_split(
    shape, dtype, has_norms=True, turn="halves", gain_dtype=None, strided=False, eps=0.1, angles=None, **options
):
    length, _, _, _, width = shape
    interleaved = turn == "interleaved"
    cos, sin = angles or tables(length, width, dtype, interleaved, strided)

    def fused(mixed, *gains):
        return GPU.split_qkv(
            mixed, HeadNorms(*gains, eps) if has_norms else None, turn and Angles(cos, sin, interleaved)
        )

    def plain(mixed, *gains):
        heads = [mixed[:, :, :, :-2].flatten(2, 3), mixed[:, :, :, -2]]
        if has_norms:
            heads = [plain_norm(x, gain, eps) for x, gain in zip(heads, gains, strict=True)]
        return *(plain_rotary(x, cos, sin, interleaved) if turn else x for x in heads), mixed[:, :, :, -1]

    gains = [random(width, dtype=gain_dtype or dtype, strided=strided) if has_norms else None for _ in range(2)]
    compare(fused, plain, (random(*shape, dtype=dtype, strided=strided), *gains), strided=strided, **options)


QKV_KERNELS = "_split_qkv", "_split_qkv_backward"


@every_dtype
@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize("turn", [None, "halves"])
@WORKER.runs(*QKV_KERNELS)
def test_split_qkv(dtype, has_norms, turn):
    check_split((2, 2, 2, 5, 24), dtype, has_norms, turn)


@pytest.mark.parametrize(
    "case",
    [
        {"shape": (1, 1, 1, 3, 2)},
        {"shape": (2, 1, 5, 7, 80), "eps": 0},
        {"shape": (1, 3, 3, 4, 256)},
        {"strided": True},
        {"dtype": BF16, "gain_dtype": FP32},
        *({"wanted": wanted} for wanted in ([0], [1], [2])),
        *({"used": [used]} for used in range(3)),
    ],
    ids=str,
)
@WORKER.runs(*QKV_KERNELS)
def test_split_qkv_in_awkward_cases(case):
    check_split(**{"shape": (2, 1, 2, 4, 12), "dtype": FP32} | case)


@WORKER.runs(*QKV_KERNELS)
def test_split_qkv_with_more_tokens_than_programs():
    with mock.patch("mindspeed_llm.device.cuda_qkv._PROGRAMS", 4):  # The interpreter would take long over 512.
        check_split((5, 2, 3, 7, 128), FP32)


@WORKER.runs("_rotate")
def test_split_qkv_and_rotary_leave_to_others_what_their_kernels_would_misread():
    check_split((3, 2, 2, 4, 12), FP32, turn="interleaved")
    check_split((3, 2, 2, 4, 7), FP32, turn=None)
    check_split((3, 2, 2, 4, 12), FP32, angles=tables(3, 12, FP32, batch=2))
    check_split((3, 2, 2, 4, 12), FP32, angles=tables(1, 12, FP32))
    with pytest.raises(RuntimeError):
        GPU.split_qkv(random(3, 2, 2, 4, 12), HeadNorms(random(6), random(6), 0.1), None)


@every_dtype
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("layout", ["two-blocks", "view", "strided", "one"])
@WORKER.runs("_rotate")
def test_rotary(dtype, interleaved, layout):
    x = {
        "two-blocks": random(2, 1, 27, 80, dtype=dtype),
        "view": random(2, 3, 3, 20, dtype=dtype).transpose(0, 1)[..., 2:14],
        "strided": random(2, 2, 3, 12, dtype=dtype, strided=True),
        "one": random(1, 1, 1, 2, dtype=dtype),
    }[layout]
    turn = tables(len(x), x.size(3), dtype, interleaved, strided := layout == "strided")
    fused = lambda x: [GPU.rotary(x, *turn, interleaved=interleaved)]  # noqa: E731
    compare(fused, lambda x: [plain_rotary(x, *turn, interleaved)], [x], strided=strided)


@every_dtype
@pytest.mark.parametrize("shape", [(2, 2, 2 * 1030), (3, 2), (2, 2048)], ids=str)
@pytest.mark.parametrize("strided", [False, True])
@WORKER.runs("_swiglu")
def test_swiglu(dtype, shape, strided):
    both = random(*shape, dtype=dtype, strided=strided)
    both[..., 0, 0], both[..., 1, 0] = -200, 200  # Their exponentials are not finite in fp32.
    grad, reference = random(*shape[:-1], shape[-1] // 2, dtype=dtype, strided=strided), exact(both).requires_grad_()
    grad_both, activation = GPU.swiglu_backward(both, grad)
    assert grad_both.dtype == activation.dtype == dtype
    assert_rounds_to(activation, plain_swiglu(reference))
    assert_rounds_to(grad_both, torch.autograd.grad(plain_swiglu(reference), reference, exact(grad))[0])
    compare(lambda x: [GPU.swiglu(x)], lambda x: [plain_swiglu(x)], [both], strided=strided)


@every_dtype
@pytest.mark.parametrize("wanted", [[0, 1], [0], [1]], ids=str)
@pytest.mark.parametrize("strided", [False, True])
@WORKER.runs("_swiglu")
def test_weighted_swiglu(dtype, wanted, strided):
    fused = lambda both, weights: [GPU.weighted_swiglu(both, weights)]  # noqa: E731
    plain = lambda both, weights: [plain_swiglu(both) * weights[:, None]]  # noqa: E731
    for rows, width, weight_dtype in ((3, 1030, FP32), (2, 24, dtype), (0, 24, FP32)):
        inputs = (
            random(rows, 2 * width, dtype=dtype, strided=strided),
            random(rows, dtype=weight_dtype, strided=strided),
        )
        compare(fused, plain, inputs, wanted, strided=strided)


@WORKER.runs()
def test_weighted_swiglu_does_not_read_past_too_few_weights():
    with pytest.raises(RuntimeError):
        GPU.weighted_swiglu(random(3, 8), random(2))


@every_dtype
@pytest.mark.parametrize("width", [1, 8200])
@pytest.mark.parametrize(("has_bias", "multiplier", "cap"), [(False, 1, None), (True, 1, None), (True, 0.5, 30)])
@WORKER.runs("_exponentiate", "_to_gradient")
def test_loss_steps(dtype, width, has_bias, multiplier, cap):
    products, bias = 3 * random(3, width, dtype=dtype) - 20, random(width, dtype=dtype) if has_bias else None
    index, inside = torch.tensor([[0], [77 % width], [width - 1]]), torch.tensor([True, False, True])
    factor, at_label, raw = random(3, 1), random(3), exact(products) + (exact(bias) if has_bias else 0)
    scaled = (raw * multiplier).requires_grad_()
    logits = scaled if cap is None else cap * torch.tanh(scaled / cap)
    peak = logits.detach().amax(1, keepdim=True)
    total = (logits - peak).exp().sum(1, keepdim=True)
    (slopes,) = torch.autograd.grad(total.sum(), scaled)
    for piece in (None, torch.empty_like(products), products):
        results = GPU.loss_steps.exponentiate(products, bias, index.to(HERE), piece, multiplier, cap)
        for actual, expected in zip(results, (peak, total, logits.gather(1, index)[:, 0]), strict=True):
            assert_rounds_to(actual, expected)
        if piece is not None:
            assert_rounds_to(piece, slopes)
    expected = exact(products) * exact(factor)
    expected[inside, index[inside, 0]] = exact(at_label)[inside]
    GPU.loss_steps.to_gradient(products, factor, index.to(HERE), inside.to(HERE), at_label)
    assert_rounds_to(products, expected)


@every_dtype
@pytest.mark.parametrize(
    ("tokens", "choices", "width", "strided"), [(5, 3, 1030, False), (4, 2, 24, True), (1, 1, 1, False)]
)
@WORKER.runs("_spread", "_collect")
def test_permute_and_unpermute(dtype, tokens, choices, width, strided):
    experts = torch.rand(tokens, 6).index_fill(1, torch.tensor(2), -1).topk(choices).indices
    owners = torch.tensor([token for expert in range(6) for token in range(tokens) if expert in experts[token]])
    x, rows = (random(count, width, dtype=dtype, strided=strided) for count in (tokens, tokens * choices))
    places = GPU.permute(x, experts.to(HERE))[1]
    compare(lambda x: GPU.permute(x, experts.to(HERE))[:1], lambda x: [x[owners]], [x], strided=strided)
    plain = lambda rows: [rows.new_zeros(tokens, width).index_add(0, owners, rows)]  # noqa: E731
    compare(lambda rows: [GPU.unpermute(rows, places)], plain, [rows], strided=strided)


def check_grouped_products(totals, sizes, left, right, overwrite):
    parts = zip(exact(left).split(sizes), exact(right).split(sizes), strict=True)
    expected = torch.stack([a.t() @ b for a, b in parts]) + (0 if overwrite else exact(totals))
    if overwrite:
        totals.fill_(math.nan)
    GPU.add_grouped_products(totals, left, right, Groups(torch.tensor(sizes), HERE), overwrite=overwrite)
    assert_rounds_to(totals, expected)


@half_dtypes
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("sizes", "outputs", "inputs", "strided", "is_wide"),
    [([0, 131, 0, 1, 64, 0], 130, 24, False, True), ([3, 70], 7, 257, True, True), ([5], 128, 1, False, False)],
    ids=["empty-groups", "strided", "16-bit-totals"],
)
@WORKER.runs("_grouped_weight_grads")
def test_grouped_weight_gradients(dtype, overwrite, sizes, outputs, inputs, strided, is_wide):
    left, right = (random(sum(sizes), width, dtype=dtype, strided=strided).div_(4) for width in (outputs, inputs))
    totals = random(len(sizes), outputs, inputs, dtype=FP32 if is_wide else dtype)
    check_grouped_products(totals, sizes, left, right, overwrite)


@pytest.mark.parametrize("overwrite", [False, True])
@WORKER.runs()
def test_grouped_weight_gradients_leave_to_torch_what_their_kernel_would_misread(overwrite):
    check_grouped_products(random(2, 8, 16), [0, 0], random(0, 8, dtype=BF16), random(0, 16, dtype=BF16), overwrite)
    check_grouped_products(random(2, 8, 16), [0, 5], random(5, 8), random(5, 16), overwrite)


def new_run(count, dtype, offset=0):
    whole = [random(count + 8), random(count + 8), *torch.zeros(2, count + 8, device=HERE)]
    whole.append(dtype and random(count + 8, dtype=dtype))
    return Buffers(*(None if each is None else each[offset : offset + count] for each in whole))


@pytest.mark.parametrize("dtype", [None, BF16, FP16], ids=["no-copy", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("lr", "betas", "eps", "decay"),
    [(0.1, (0.9, 0.999), 1e-8, 0.1), (1, (0.0, 0.95), 1e-2, 0), (0, (0.9, 0.95), 1e-8, 1)],
)
@WORKER.runs("_adamw")
def test_adamw(dtype, lr, betas, eps, decay):
    runs = [new_run(2500, dtype), new_run(1027, dtype, offset=3), new_run(1024, dtype), new_run(1, dtype)]
    weights = [exact(run.master) for run in runs]
    optimizer = torch.optim.AdamW(weights, lr, betas, eps, decay)
    for step, scale in enumerate((1.0, 0.25, 3.0, 0.0), 1):
        for run, weight in zip(runs, weights, strict=True):
            weight.grad = exact(run.grad.copy_(random(len(weight)) * (torch.arange(len(weight)) != 5).to(HERE))) * scale
        GPU.adamw(runs, Hyperparameters(lr, *betas, eps, decay, step), torch.tensor(scale, device=HERE))
        optimizer.step()
        for run, weight in zip(runs, weights, strict=True):
            assert_rounds_to(run.master, weight)
            assert_rounds_to(run.exp_avg, optimizer.state[weight]["exp_avg"])
            assert_close(exact(run.exp_avg_sq), optimizer.state[weight]["exp_avg_sq"], rtol=1e-5, atol=0)
            assert dtype is None or run.weight.equal(run.master.to(dtype))


@WORKER.runs("_adamw")
def test_adamw_from_remainders_has_the_same_bits_at_ties():
    whole = new_run(1500, BF16, offset=3)
    lows = torch.tensor([0x8000, 0x8000, 0x7FFF, 0x8001, 0], dtype=torch.int32, device=HERE).repeat(300)
    whole.master.view(torch.int32).bitwise_and_(-(2**16)).bitwise_or_(lows)
    whole.weight.copy_(whole.master)
    lean = Buffers(*(each.clone() for each in whole))._replace(master=torch.empty_like(lows, dtype=torch.int16))
    remainders.keep(whole.master, lean.weight, lean.master, lean.exp_avg_sq)
    # Without a rate the ties stay, first beside second moments of zero.
    for step, (lr, scale) in enumerate([(0, 0.0), (0, 1.0), (0.1, 0.5), (0.1, math.nan), (0.1, 2.0)], 1):
        for run in (whole, lean):
            GPU.adamw([run], Hyperparameters(lr, 0.9, 0.95, 1e-8, 0.1, step), torch.tensor(scale, device=HERE))
        assert lean.weight.equal(whole.weight)
        assert remainders.master_of(lean.weight, lean.master, lean.exp_avg_sq).equal(whole.master)
        assert lean.exp_avg_sq.abs().equal(whole.exp_avg_sq)


@WORKER.runs("_adamw")
def test_adamw_changes_nothing_under_a_scale_of_nan():
    run = Buffers(*(random(1030).abs() for _ in range(4)), random(1030, dtype=BF16))
    before = [each.clone() for each in run]
    GPU.adamw([run], Hyperparameters(0.1, 0.9, 0.95, 1e-8, 0.1, 3), torch.tensor(math.nan, device=HERE))
    assert all(itertools.starmap(torch.equal, zip(run, before, strict=True)))


@pytest.mark.parametrize(
    ("dtype", "heads", "key", "value", "programs", "has_extras"),
    [(BF16, 3, 24, 16, 16, False), (FP16, 2, 136, 40, 24, True), (FP16, 1, 16, 16, 1, False)],
)
@WORKER.runs("_attend_to_cache", "_join_splits")
def test_attention_over_a_cache_reads_only_each_rows_own_columns(dtype, heads, key, value, programs, has_extras):
    size, positions = 150, [0, 64, 149, 333]  # The last has gone round its ring.
    query = random(4, 2, heads + 1, key, dtype=dtype)[:, :, :-1]
    keys, values = (random(5, 2, size, width, dtype=dtype) for width in (key, value))
    for row, position in enumerate([*positions, -1]):
        keys[row, :, position + 1 :] = values[row, :, position + 1 :] = math.nan
    slopes, sinks = random(2, heads, 1).abs() / 20, random(2, heads, 1)
    extras = {"softcap": 3.0, "slopes": slopes.flatten(), "sinks": sinks.flatten()} if has_extras else {}
    columns = Columns(torch.tensor(positions, device=HERE), size, size)
    with mock.patch.object(cuda._triton_kernels("cuda_decoding"), "_PROGRAMS", programs):
        output = GPU.attend_to_cache(query, keys, values, columns, AttentionRule(scale=0.2, **extras))
    for row, position in enumerate(positions):
        seen = torch.arange(max(0, position + 1 - size), position + 1)
        scores = 0.2 * exact(query[row]) @ exact(keys[row])[:, seen % size].mT
        if has_extras:
            scores = torch.cat([3 * (scores / 3).tanh() - exact(slopes) * (position - seen), exact(sinks)], 2)
        weights, own = scores.softmax(2)[..., : len(seen)], exact(values[row])[:, seen % size]
        # Each weight is rounded to the values' type, and so is the result.
        assert ((exact(output[row]) - weights @ own).abs() <= torch.finfo(dtype).eps * (weights @ own.abs())).all()


@WORKER.runs("_gumbel")
def test_the_noise_is_the_portable_one():
    keys = torch.randint(2**32, (3, 5)).t()
    assert_close(GPU.gumbel_noise(keys.to(HERE), 5003).cpu(), noise.gumbel(keys, 5003), rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("launch", cuda_launches.KERNELS, ids=lambda launch: launch.__name__)
@INTERPRETER.runs()
def test_no_offset_overflows_and_no_grid_is_too_large(launch):
    from tests.cuda_interpreter import at_the_far_end

    tokens = 2**22 + 1  # Even the narrowest tensor then has over 2**31 elements.
    # The integers that it loads: the last group's edges, or the last rows.
    integers = {cuda_launches.grouped_products: [tokens - 3, tokens], cuda_launches.permute: [8 * tokens - 1] * 8}
    integers[cuda_launches.attend_to_cache] = [1023]  # A position.
    options = {"shape": (256, 4096, 7168)} if launch is cuda_launches.grouped_products else {}
    with at_the_far_end(integers.get(launch, ())):
        launch(tokens, **options)
        if launch is cuda_launches.split_qkv:
            launch(tokens, batch=2, gain=BF16)
        if launch is cuda_launches.rotary:
            launch(tokens, batch=2, interleaved=True)


def test_every_triton_kernel_is_compared():
    tests = [each for name, each in globals().items() if name.startswith("test_")]
    assert not unchecked_kernels(kernel for test in tests for kernel in getattr(test, "kernels", ()))


def test_a_new_kernel_counts_as_unchecked(tmp_path):
    text = "import triton\n@triton.jit(debug=True)\ndef _new(): _part()\n@triton.jit\ndef _part(): ..."
    (tmp_path / "new.py").write_text(text)
    assert unchecked_kernels([], tmp_path) == {"_new", "_part"}
    assert unchecked_kernels(["_part"], tmp_path) == {"_new"}
    assert not unchecked_kernels(["_new"], tmp_path)


@pytest.mark.parametrize("window", [None, 5])
def test_packed_attention_binds_to_torchs_flash_kernel(window):
    from tests.support.ranks import on_ranks

    def check():
        cuda._has_flash = lambda: True
        with FakeTensorMode():
            query, key, value = (torch.empty(9, *each, dtype=torch.bfloat16) for each in ((4, 16), (2, 16), (2, 8)))
            rule, edges = AttentionRule(scale=0.1, window=window, dropout=0.1), torch.empty(3, dtype=torch.int32)
            assert cuda.DEVICE.packed_attention(query, key, value, [4, 5], edges, rule).shape == (9, 4, 8)

    on_ranks(check)  # After fake tensors, a process's forks can no longer run backward.
