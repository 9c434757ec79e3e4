"""Triton's own JIT compiles each launch for a GPU that is not there, and we read what it made."""

import contextlib
import functools
import re
import subprocess
import tempfile
from types import SimpleNamespace

import pytest

from mindspeed_llm.device import cuda
from tests import cuda_launches as launches
from tests.cuda_launches import BF16, FP32, KERNELS
from tests.cuda_worker import Worker, unchecked_kernels

SHARED_BYTES = 99 * 1024  # The least that a block may have from Ampere on.
_state = SimpleNamespace(architecture=90, compiled=[], names=set())


def prepare():
    import triton
    from triton.backends.compiler import GPUTarget

    def compile_only(kernel, *args, grid, warmup, **options):
        _state.compiled.append(run(kernel, *args, grid=grid, warmup=True, **options))
        _state.names.add(kernel.__name__)

    run, triton.JITFunction.run = triton.JITFunction.run, compile_only
    driver = SimpleNamespace(
        get_current_device=lambda: _state.architecture,  # Each device has its own target and its own kernels.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", _state.architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    cuda._capability = lambda: divmod(_state.architecture, 10)


@contextlib.contextmanager
def noting_launches():
    _state.names.clear()
    yield _state.names


WORKER = Worker(prepare, noting_launches, TRITON_INTERPRET="0")


@pytest.fixture(scope="module", autouse=True)
def _closing_the_worker(tmp_path_factory):
    WORKER.variables["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
    yield
    WORKER.close()


def compiled(launch, tokens, options, architecture=90):
    _state.architecture, _state.compiled = architecture, []
    launch(tokens, **options)
    assert {kernel.name for kernel in _state.compiled} == KERNELS[launch]
    return set(_state.compiled)


@functools.cache
def resources(kernel):
    """Registers, and bytes of stack and of local memory, where spills go."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name: int(re.search(rf"\b{name}:(\d+)", text)[1]) for name in ("REG", "STACK", "LOCAL")}


def load_widths(kernel):
    """The bytes that each instruction reads from global memory."""
    loads = re.findall(r"\bld\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", kernel.asm["ptx"])
    copies = re.findall(r"\bcp\.async\.c[ag]\.shared\.global[^,]*,[^,]*, *(\w+)", kernel.asm["ptx"])
    return [int(count or 1) * int(bits) // 8 for count, bits in loads] + [int(size, 0) for size in copies]


def check(kernel, is_aligned=True):
    used, widths = resources(kernel), load_widths(kernel)
    print(kernel.name, used, f"{kernel.metadata.shared} bytes shared", {each: widths.count(each) for each in {*widths}})
    assert used["STACK"] == used["LOCAL"] == 0, f"{kernel.name} spills: {used}"
    assert kernel.metadata.shared <= SHARED_BYTES
    scalars = len(re.findall(r"tt\.load [^:]*: !tt\.ptr", kernel.asm["ttgir"]))
    # These read one fp32 number for each head, or for each split of it.
    scalars += min(widths.count(4), {"_attend_to_cache": 2, "_join_splits": widths.count(16) + 1}.get(kernel.name, 0))
    if is_aligned and kernel.name != "_gumbel":  # That reads three keys and nothing else.
        assert 16 in widths and sum(each < 16 for each in widths) <= scalars, f"{kernel.name} loads {widths} bytes"


def cases(*rows):
    names = [" ".join([launch.__name__, *(f"{key}={value}" for key, value in each.items())]) for launch, each in rows]
    return pytest.mark.parametrize(("launch", "options"), rows, ids=names)


# The variant of each with the most code in it.
FULLEST = [(launch, {"gain": BF16} if launch is launches.split_qkv else {}) for launch in KERNELS]
OTHERS = [
    (launches.norm, {"has_branch": False, "trained": False}),
    (launches.norm, {"width": 2560, "gain": FP32}),
    (launches.norm, {"width": 12288}),
    (launches.norm, {"width": 16384}),
    (launches.norm, {"width": 8192, "gain": FP32, "dtype": FP32}),
    (launches.split_qkv, {}),
    (launches.split_qkv, {"turns": False}),
    (launches.split_qkv, {"batch": 2, "gain": BF16, "trained": False}),
    (launches.split_qkv, {"width": 64, "gain": BF16}),
    (launches.split_qkv, {"width": 80, "gain": BF16}),
    (launches.split_qkv, {"width": 256, "gain": FP32, "batch": 2}),
    (launches.rotary, {"width": 80, "batch": 2}),
    (launches.rotary, {"width": 256}),
    (launches.rotary, {"width": 64, "interleaved": True}),
    (launches.rotary, {"width": 80, "interleaved": True, "batch": 2}),
    (launches.weighted_swiglu, {"weights": BF16, "trained": False}),
    (launches.loss, {"trained": False}),
    (launches.loss, {"has_bias": True, "cap": 30}),
    (launches.grouped_products, {"overwrite": True}),
    (launches.grouped_products, {"totals": BF16}),
    (launches.adamw, {"has_copy": False, "count": 4096}),
    (launches.adamw, {"master": launches.INT16}),
    (launches.attend_to_cache, {"heads": 8, "key": 64, "value": 64, "has_extras": True}),
    (launches.attend_to_cache, {"heads": 1, "key": 192}),
    (launches.attend_to_cache, {"heads": 16, "key": 256, "value": 256}),
]


@cases(*FULLEST, *OTHERS)
@WORKER.runs()
def test_for_hopper_it_compiles_once_with_wide_loads_and_no_spills(launch, options):
    kernels = compiled(launch, 4096, options)
    for kernel in kernels:
        check(kernel)
    for tokens in (1, 190):
        assert compiled(launch, tokens, options) == kernels, f"it compiles again for {tokens} tokens"


@cases(*FULLEST)
@WORKER.runs()
def test_it_compiles_for_ampere(launch, options):
    for kernel in compiled(launch, 4096, options, architecture=80):
        check(kernel)


@cases((launches.loss, {"width": 1}), (launches.adamw, {"count": 1}))
@WORKER.runs()
def test_it_compiles_where_a_size_of_one_becomes_a_constant(launch, options):
    for kernel in compiled(launch, 1, options):
        check(kernel, is_aligned=False)


def test_every_triton_kernel_is_compiled():
    assert not unchecked_kernels(set().union(*KERNELS.values()))
