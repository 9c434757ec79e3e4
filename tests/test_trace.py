"""`plan --trace`: its counts against arithmetic, and a ratchet on what a step asks of the host and the device."""

import contextlib
import functools
import json

import pytest

from tests.support import tuning
from tests.support.accelerator import ROOT, Accelerator
from tests.support.commands import EP2, EXPERTS, PP2, RECOMPUTE, RING, ROPE, SHARDED, SP, TP2, ULYSSES, long
from tests.test_multi_token import FROM_FLAGS

LAYERS, HIDDEN, FFN, VOCABULARY, TOKENS = 2, 512, 2048, 8192, 2 * 1024
DENSE = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": FFN,
    "vocab_size": VOCABULARY,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
MOE = DENSE | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
IN_MATMULS = LAYERS * HIDDEN * (2 * HIDDEN + HIDDEN // 2 + 3 * FFN) + VOCABULARY * HIDDEN
PARAMETERS = IN_MATMULS + VOCABULARY * HIDDEN + (2 * LAYERS + 1) * HIDDEN
ROWS = ("--bf16", "--seq-length", 1024, "--micro-batch-size", 2)
GRAPHS, TWO = ("--device-graphs", "on"), ("--world-size", 2)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("dense", "moe", "deep-moe")}
    for folder, config in zip(folders.values(), (DENSE, MOE, MOE | {"num_hidden_layers": 8}), strict=True):
        (folder / "config.json").write_text(json.dumps(config))
    with contextlib.ExitStack() as servers:

        @functools.cache
        def server(kind):
            process = Accelerator(MINDSPEED_LLM_DEVICE=f"traced-{kind}", PYTHONPATH=str(ROOT))
            return servers.enter_context(contextlib.closing(process))

        @functools.cache
        def attempt(command, *flags, model="dense", device="cuda", before=""):
            words = (command, "--trace", *(("--hf-model", folders[model]) if model else ()), "--device", device, *flags)
            return server(device).attempt("plan", *words, before=before)

        yield attempt


@pytest.fixture(scope="module")
def trace(plan):
    def figures(*flags, **options):
        run = plan(*flags, "--json", **options)
        assert run.status == 0, run.stderr
        return json.loads(run.stdout)["trace"]

    return figures


@pytest.fixture(scope="module")
def cases(chat_llama, tmp_path_factory):
    chats = tuning.save_records(tmp_path_factory.mktemp("chats") / "chats.jsonl", tuning.chats(40))
    samples = ("finetune", "--bf16", "--lora-r", 16, "--data-path", chats, "--tokenizer-model", chat_llama)
    full = ("pretrain", *ROWS)
    decoding = ("generate", "--bf16", "--seq-length", 1024, "--micro-batch-size", 64, "--temperature", 1)
    return {
        "full": (full, {}),
        "full-graphs": ((*full, *GRAPHS), {}),
        "qlora": ((*full, "--qlora"), {}),
        "samples": (samples, {}),
        "samples-graphs": ((*samples, *GRAPHS), {}),
        "sharded": ((*full, "--world-size", 8, *SHARDED, "--no-overlap-grad-reduce"), {}),
        "overlapped": ((*full, "--world-size", 8), {}),
        "tp2-sp": ((*full, *TWO, *TP2, *SP), {}),
        "moe": (full, {"model": "moe"}),
        "moe-ep2": ((*full, *TWO, *EP2, "--no-distributed-optimizer"), {"model": "moe"}),
        "decoding": (decoding, {}),
        "decoding-graphs": ((*decoding, *GRAPHS), {}),
        "npu-decoding-tp2": ((*decoding, *TWO, *TP2, *GRAPHS), {"device": "npu"}),
        "npu-qlora": ((*full, "--qlora"), {"device": "npu"}),
    }


COUNTS = ("launches", "python_calls", "host_waits", "device_gb", "optimizer_bytes_per_parameter", "collective_gb")
COUNTS += ("peak_memory_mib",)
# Lower a figure when a change improves it. Raise one only for a feature that is worth its cost on an accelerator.
RATCHET = {
    "full": (165, 2157, 1, 1.561, 36.1, 0.0, 365.46),
    "full-graphs": (48, 1199, 1, 1.561, 36.1, 0.0, 365.52),
    "qlora": (204, 2443, 1, 1.094, 34.0, 0.0, 120.83),
    "samples": (198, 2833, 1, 0.177, 34.0, 0.0, 48.38),
    "samples-graphs": (39, 1800, 1, 0.276, 34.0, 0.0, 146.63),
    "sharded": (155, 2400, 1, 1.085, 50.79, 0.096, 205.31),
    "overlapped": (161, 2400, 1, 1.186, 50.79, 0.096, 205.31),
    "tp2-sp": (176, 2853, 1, 0.845, 36.1, 0.05, 187.15),
    "moe": (258, 2507, 3, 1.738, 35.51, 0.0, 484.0),
    "moe-ep2": (280, 2848, 5, 1.542, 36.1, 0.073, 376.21),
    "decoding": (54, 257, 0, 0.1226, 0.0, 0.0, 101.01),
    "decoding-graphs": (4, 47, 0, 0.1226, 0.0, 0.0, 101.01),
    "npu-decoding-tp2": (4, 48, 0, 0.2682, 0.0, 0.00138, 67.82),
    "npu-qlora": (330, 2623, 1, 2.116, 46.0, 0.0, 225.63),
}
# Python's calls move with the libraries' versions.
SLACK = dict.fromkeys(COUNTS, 0.02) | {"python_calls": 0.1, "host_waits": 0}


@pytest.mark.parametrize("name", RATCHET)
def test_the_counts_do_not_grow(trace, cases, name):
    flags, options = cases[name]
    figures = trace(*flags, **options)
    expected = {key: pytest.approx(each, rel=SLACK[key]) for key, each in zip(COUNTS, RATCHET[name], strict=True)}
    assert {key: figures[key] for key in COUNTS} == expected


def test_decoding_at_8b_is_within_half_again_of_reading_the_weights_and_the_cache(trace, cases, tmp_path):
    sizes = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(DENSE | sizes | heads))
    figures = trace(*cases["decoding-graphs"][0], "--hf-model", tmp_path, model=None)
    read = 2 * (8_030_261_248 - 128256 * 4096) + 64 * 1024 * 32 * 2 * 8 * 128 * 2
    assert figures["floor_ms"] == pytest.approx(read / 3e9, rel=1e-3)
    assert read < figures["device_gb"] * 1e9 and figures["step_ms"] <= 1.5 * figures["floor_ms"]


def test_watching_for_signals_adds_one_launch_and_no_wait(trace, cases, tmp_path):
    flags, _ = cases["overlapped"]
    plain, saving = trace(*flags), trace(*flags, "--save", tmp_path)
    assert saving["host_waits"] == plain["host_waits"] == 1 and saving["launches"] == plain["launches"] + 1


def _kind(figures, kind):
    return next(each for each in figures["collectives"] if each["kind"] == kind)


def test_three_of_four_chunks_of_the_all_to_all_have_experts_to_hide_behind(trace, cases):
    flags, options = cases["moe-ep2"]
    plain, chunked = trace(*flags, **options), trace(*flags, "--moe-alltoall-overlap-comm", **options)
    before, after = _kind(plain, "all-to-all"), _kind(chunked, "all-to-all")
    assert before["overlapped_gb"] == 0
    assert before["gb"] * 1e9 == pytest.approx(LAYERS * 4 * 2 * TOKENS * HIDDEN * 2, rel=0.05)
    assert after["gb"] == pytest.approx(before["gb"], rel=0.05)
    assert after["overlapped_gb"] == pytest.approx(0.75 * after["gb"], rel=0.05)
    assert (chunked["host_waits"], chunked["tflop"]) == (plain["host_waits"], pytest.approx(plain["tflop"], rel=0.01))


@pytest.mark.parametrize(
    ("flag", "device", "share"),
    [("--use-ascend-coc", "cuda", 0.75), pytest.param("--use-ascend-mc2", "npu", 1, marks=pytest.mark.sweep)],
)
def test_tensor_parallelisms_collectives_hide_behind_their_own_matmuls(trace, cases, flag, device, share):
    flags, _ = cases["tp2-sp"]
    options = {} if device == "cuda" else {"device": device}
    plain, overlapped = trace(*flags, **options), trace(*flags, flag, **options)
    # Of a block's five, two in backward hide behind whole matmuls without the flag.
    stream = LAYERS * 2 * TOKENS * HIDDEN * 2 / 1e9
    assert overlapped["collective_gb"] == pytest.approx(plain["collective_gb"])
    gain = overlapped["overlapped_collective_gb"] - plain["overlapped_collective_gb"]
    assert gain == pytest.approx(3 * share * stream)


@pytest.mark.parametrize("level", [pytest.param("level0", marks=pytest.mark.sweep), "level1"])
def test_plan_knows_what_zero_memory_saves(plan, level):
    def peaks(*flags):
        job = ("pretrain", *ROWS, "--micro-batch-size", 16, *TWO, *EP2, "--json", *flags)
        result = json.loads(plan(*job, model="deep-moe").stdout)
        return result["peak_memory_mib"], result["trace"]["peak_memory_mib"]

    (estimated, traced), (lean_estimated, lean_traced) = peaks(), peaks("--moe-zero-memory", level)
    assert traced - lean_traced == pytest.approx(estimated - lean_estimated, rel=0.1)
    assert lean_traced < 0.9 * traced


def test_the_routers_losses_wait_only_to_be_logged(trace, cases):
    kinds = ("--moe-router-load-balancing-type", "aux_loss", "seq_aux_loss", "global_aux_loss")
    losses = (*kinds, "--moe-aux-loss-coeff", 0.1, 0.1, 0.1, "--moe-z-loss-coeff", 0.1)
    flags, options = cases["moe-ep2"]
    # Megatron's log waits once for each term, and always has the first.
    assert trace(*flags, *losses, **options)["host_waits"] == trace(*flags, **options)["host_waits"] + 3


@pytest.mark.long
def test_quantile_balancing_can_be_traced(plan):
    model = ("--num-layers", 2, "--hidden-size", 128, "--num-attention-heads", 2, "--vocab-size", 256, *ROPE, *EXPERTS)
    routing = ("--moe-router-load-balancing-type", "quantile_balancing")
    run = plan("pretrain", *ROWS, *model, *routing, model=None)
    assert run.status == 0, run.stderr


def test_a_full_step_counts_what_arithmetic_gives(trace):
    figures = trace("pretrain", *ROWS)
    attention = LAYERS * 7 * TOKENS * 1024 * HIDDEN
    assert figures["tflop"] * 1e12 == pytest.approx(6 * TOKENS * IN_MATMULS + attention, rel=1e-6)
    zeroed = 4 * 2 * VOCABULARY * HIDDEN  # The embedding's gradient and the head's.
    assert figures["optimizer_bytes_per_parameter"] == pytest.approx(34 + zeroed / PARAMETERS, abs=0.01)
    assert 18 * PARAMETERS < figures["peak_memory_mib"] * 2**20 < 18 * PARAMETERS + 150 * 2**20
    assert figures["floor_ms"] < figures["busy_ms"] <= figures["step_ms"]
    assert (figures["hardware"], figures["collective_gb"]) == ("NVIDIA H100", 0)


def test_a_sharded_step_reduces_fp32_gradients_and_gathers_bf16_weights(trace):
    figures = trace("pretrain", *ROWS, "--world-size", 8, *SHARDED)
    assert figures["collective_gb"] * 1e9 == pytest.approx((4 + 2) * PARAMETERS, rel=1e-3)


def test_graphs_launch_the_same_matmuls(trace):
    eager, replayed = trace("pretrain", *ROWS), trace("pretrain", *ROWS, *GRAPHS)
    assert replayed["tflop"] == pytest.approx(eager["tflop"])
    assert eager["kernels"] <= replayed["kernels"] <= eager["kernels"] + 10


def test_a_budget_beyond_a_ranks_share_pads_no_further(trace, cases):
    job = (*cases["samples-graphs"][0], "--seq-length", 128, "--global-batch-size", 8, "--world-size", 8)
    whole, beyond = (trace(*job, "--micro-batch-tokens", tokens) for tokens in (128, 65536))
    assert (beyond["tflop"], beyond["peak_memory_mib"]) == (whole["tflop"], whole["peak_memory_mib"])


def test_a_schedule_in_samples_can_be_traced(trace):
    schedule = ("--train-samples", 64, "--lr-warmup-samples", 8, "--lr-decay-samples", 32)
    schedule += ("--lr-decay-style", "WSD", "--lr-wsd-decay-samples", 8)
    assert trace("pretrain", *ROWS, *schedule)["tflop"] == trace("pretrain", *ROWS)["tflop"]


def test_a_job_fits_only_if_its_traced_peak_does(plan):
    def result(*flags):
        return json.loads(plan("pretrain", *ROWS, "--qlora", "--json", *flags, device="npu").stdout)

    estimated, traced = result()["peak_memory_mib"], result()["trace"]["peak_memory_mib"]
    assert estimated < traced
    assert not result("--device-memory", (estimated + traced) / 2 / 0.9 / 1024)["fits"]
    assert result("--device-memory", (traced + 1) / 0.9 / 1024)["fits"]


@pytest.mark.parametrize(
    ("device", "flags", "says"),
    [("npu", ("--bf16",), "samples on npu"), ("cuda", (), "samples without --bf16")],
)
def test_samples_that_no_graph_can_take_are_named(plan, device, flags, says):
    notes = json.loads(plan("finetune", *flags, *GRAPHS, "--json", device=device).stdout)["notes"]
    assert [note for note in notes if f"--device-graphs does not work with {says}" in note]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fallback_from_graphs_is_among_the_notes(plan, ranks):
    run = plan("pretrain", *ROWS, *GRAPHS, "--world-size", ranks, "--json", before=A_WAIT_IN_EACH_LAYER)
    (note,) = (each for each in json.loads(run.stdout)["notes"] if "--device-graphs" in each)
    assert "makes the host wait" in note


A_WAIT_IN_EACH_LAYER = """
from mindspeed_llm.layers.mlp import SwiGLUMLP
def forward(self, x, real=SwiGLUMLP.forward, **named):
    x.sum().item()
    return real(self, x, **named)
SwiGLUMLP.forward = forward
"""


def test_the_table_names_each_wait_and_says_that_times_are_predicted(plan):
    run = plan("pretrain", *ROWS, before=A_WAIT_IN_EACH_LAYER)
    assert "predicted for an NVIDIA H100" in run.stdout
    assert "0.00 GB in collectives, of which 0.00 have a matmul or attention to hide behind" in run.stdout
    assert f"{1 + LAYERS} wait(s)" in run.stdout
    assert "mindspeed_llm/training/readback.py:" in run.stdout
    assert any(line.split()[:1] == [str(LAYERS)] and ":4 in forward" in line for line in run.stdout.splitlines())


def test_an_npu_gets_its_own_operators_and_no_times(trace):
    figures = trace("pretrain", *ROWS, "--qlora", device="npu")
    assert [figures[key] for key in ("busy_ms", "step_ms", "floor_ms", "hardware")] == [None] * 4
    assert any(each["name"].startswith("npu_") for each in figures["operators"])
    assert figures["tflop"] == pytest.approx(trace("pretrain", *ROWS, "--qlora")["tflop"], rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "share"),
    [((*TWO, *PP2), None), ((*TWO, *RING), 0.5), long((*TWO, *ULYSSES), 0.5), long(RECOMPUTE, None)],
    ids=["pp2", "ring", "ulysses", "recompute"],
)
def test_other_layouts_are_traced(trace, flags, share):
    figures = trace("pretrain", *ROWS, *flags)
    assert figures["launches"] > 0
    assert (figures["collective_gb"] > 0) == (flags != RECOMPUTE)
    assert share is None or figures["tflop"] == pytest.approx(share * trace("pretrain", *ROWS)["tflop"], rel=0.03)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (("pretrain", "--fp16"), "cannot follow --fp16"),
        (("pretrain", *TWO, "--use-torch-fsdp2"), "cannot follow FSDP"),
        (("finetune", *TWO, *PP2), "cannot follow pipeline stages"),
        (("evaluate",), "not evaluate"),
        (("finetune", "--stage", "grpo", "--reward", "length:5", "--seq-length", 512), "sampling of --stage grpo"),
        (("generate", "--num-beams", 2), "--num-beams"),
        (("pretrain", "--device", "cpu"), "not a CPU"),
    ],
)
def test_what_it_cannot_trace_gets_one_line(plan, words, says):
    run = plan(*words)
    assert (run.status, run.stderr.count("\n")) == (2, 1), run.stderr
    assert says in run.stderr


def test_sparse_attention_and_mtp_keep_no_table_of_the_length_squared_and_no_logits(trace):
    job = ("pretrain", *FROM_FLAGS, "--num-layers", 1, "--vocab-size", 32768, "--bf16", "--index-n-heads", 1)
    # In bf16, either would take 2,048 MiB.
    assert trace(*job, "--seq-length", 32768, model=None)["peak_memory_mib"] < 1024
    job += ("--kv-lora-rank", 512, "--qk-pos-emb-head-dim", 64, "--index-head-dim", 128, "--index-n-heads", 8)
    job += ("--num-attention-heads", 32, "--index-topk", 1024)  # The sizes that the NPU's operators take.
    job += ("--vocab-size", 256)  # The head's chunks would be most of the launches.
    short, longer = (trace(*job, "--seq-length", each, model=None, device="npu") for each in (16384, 32768))
    assert longer["peak_memory_mib"] == pytest.approx(2 * short["peak_memory_mib"], rel=0.02)
    assert longer["launches"] < 1000


def test_a_small_model_with_layernorm_in_bf16(trace):
    """Its values are followed on the host, whose backward of that norm takes no fp32 statistics beside bf16 weights."""
    model = ("--num-layers", 1, "--hidden-size", 64, "--num-attention-heads", 4, "--vocab-size", 256)
    assert trace("pretrain", *model, "--bf16", "--seq-length", 32, model=None)["launches"] > 0
