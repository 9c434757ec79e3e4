"""Our own settings. Megatron's keep its own declarations. Imports nothing heavy, so that `--help` answers at once."""

from dataclasses import dataclass
from typing import Literal

from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.objectives import OBJECTIVES
from mindspeed_llm.options import Options, above_zero, below, counts, not_negative, option, positive, required, up_to

CHAT_TOKENS = 512
TEMPLATE_FLAGS = ("chat_template", "chat_template_kwargs")
_MOST_EPOCHS = 1e9
_BASE = "where a checkpoint's base model is now, if it has moved"


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(Options):
    """They concern the process, and are read before Megatron is imported."""

    title = "launching"

    config: list[str] | None = option(
        None, "read settings from this YAML file; flags override it; may be repeated", "FILE", repeats=True
    )
    nproc: int | None = option(None, "start N ranks on this machine (default: 1)", "N", positive)
    device: Literal["auto", "cpu", "cuda", "npu"] = option("auto", "(default: auto)")
    json: bool = option(False, "put only JSON on standard output")
    verbose: bool = option(False, "show all that Megatron prints, and tracebacks")
    help_megatron: bool = option(False, "list all of Megatron's flags, and exit")


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    title = "run"

    hf_model: str | None = option(None, "take the architecture, tokenizer and weights from this model", "NAME_OR_DIR")
    add_tokens: list[str] | None = option(
        None,
        "add these to the tokenizer and the model, and train their rows; they may exist already",
        "TOKEN",
        extends=True,
    )
    epochs: float | None = option(None, "passes over the data (finetune's default: 1)", "X", up_to(_MOST_EPOCHS))
    json_keys: list[str] = option(["text"], "where records keep text (default: text)", "KEY")
    eval_at_start: bool = option(False, "validate before the first step too")
    eval_samples: int = option(256, "sequences per validation (default: 256)", "N", positive)
    sample_prompt: list[str] | None = option(
        None, "show the answer to this at each validation; may be repeated", "TEXT", repeats=True
    )
    sample_tokens: int = option(64, "the longest such answer (default: 64)", "N", positive)
    loss_per_micro_batch: bool = option(False, "weigh micro-batches alike, not tokens, as MindSpeed does")
    fast_path: bool = option(True, "use Megatron's own layers, for comparison")
    device_graphs: Literal["auto", "on", "off"] = option(
        "auto", "replay each pass as a CUDA or NPU graph (auto is off until that has passed on a real device)"
    )
    metrics_file: str | None = option(None, "append a line of JSON per logged step and per validation", "F")


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(Options):
    title = "checkpoints"

    keep_last: int | None = option(None, "after each good save, delete all but the newest N checkpoints", "N", positive)
    keep_best: bool = option(False, "save at each validation that is the best so far, and keep the best of all")
    early_stopping_patience: int | None = option(
        None, "stop after N validations in a row without a better loss (0: never)", "N", not_negative
    )
    no_shared_storage: bool = option(False, "hosts may have a --save folder each; each gets a whole copy")


@dataclass(frozen=True, kw_only=True)
class DataParallelOptions(Options):
    title = "data parallelism"

    no_distributed_optimizer: bool = option(False, "keep Adam's whole state on every replica, and do not shard it")
    no_overlap_grad_reduce: bool = option(False, "sum the gradients after the backward pass, not during it")


@dataclass(frozen=True, kw_only=True)
class PipelineOptions(Options):
    title = "pipeline"

    num_layer_list: list[int] | None = option(None, "the number of layers on each pipeline stage", "N,N,...", counts)
    balance_stages: bool = option(False, "split the layers by cost, even where they would divide evenly")


@dataclass(frozen=True, kw_only=True)
class ContextOptions(Options):
    title = "long sequences, with --context-parallel-size N"

    context_parallel_algo: Literal["megatron_cp_algo", "ulysses_cp_algo", "hybrid_cp_algo"] | None = option(
        None, "ring attention (the default), Ulysses, or both"
    )
    ulysses_degree_in_cp: int | None = option(None, "for the hybrid: the ranks that share out the heads", "N", positive)
    attention_mask_type: Literal["causal", "general"] = option(
        "causal", "keep documents apart by their lengths (the default), or by blocks of a mask"
    )


@dataclass(frozen=True, kw_only=True)
class SampleOptions(Options):
    title = "samples"

    stage: str | None = option(
        None,
        "the objective (default: sft, which trains on the answers)",
        choices=[name for name, each in OBJECTIVES.items() if not each.reads_text],
    )
    pack: bool = option(False, "fill each sequence with as many samples as fit")
    micro_batch_tokens: int | None = option(
        None,
        "without --micro-batch-size, join samples up to N tokens a forward pass (default: --seq-length)",
        "N",
        positive,
    )
    split_method: Literal["end", "each-file", "random"] | None = option(
        None, "what --split holds out: the data's end (the default), each file's end, or random records of each file"
    )
    split_seed: int | None = option(None, "for that draw, which ignores --seed (default: 0)", "N", not_negative)
    no_shuffle: bool = option(False, "train on the samples in the order of the files")
    padded_samples: bool = option(False, "fill an epoch's last batch with its first samples")
    map_keys: list[str] | None = option(None, "name your records' keys, as in question=Q answer=A", "OURS=YOURS")
    chat_template_kwargs: list[str] | None = option(
        None, "settings of the chat template, as in enable_thinking=false", "NAME=VALUE"
    )
    show: int | None = option(None, "print N samples, with the trained tokens marked", "N", positive)
    workers: int | None = option(None, "processes that tokenise samples (default: the cores, up to 16)", "N", positive)


@dataclass(frozen=True, kw_only=True)
class AdapterOptions(Options):
    title = "adapters"

    lora_r: int | None = option(None, "train LoRA adapters of this rank (--qlora's default: 16)", "N", positive)
    qlora: bool = option(False, "train adapters on a base whose linears are kept in 4 bits")
    lora_alpha: float | None = option(None, "(default: twice the rank)", "X", above_zero)
    lora_dropout: float | None = option(None, "(default: 0)", "P", below(1))
    lora_target_modules: list[str] | None = option(None, "such as linear_qkv or v_proj (default: all-linear)", "NAME")
    lora_modules_to_save: list[str] | None = option(None, "train these in full, such as embed_tokens or norm", "NAME")
    lora_rank_pattern: list[str] | None = option(None, "other ranks for some modules, as in v_proj=64", "NAME=N")
    lora_alpha_pattern: list[str] | None = option(None, "and other alphas", "NAME=X")
    use_dora: bool = option(False, "DoRA: train the length of each row of an adapted weight too")
    use_rslora: bool = option(False, "rsLoRA: scale the update by alpha over the square root of the rank")
    lora_load: str | None = option(None, "start from this PEFT adapter, or this checkpoint's adapters", "NAME_OR_DIR")
    qlora_double_quant: bool = option(False, "quantise the scales too: 4.1 bits a weight, not 4.5")
    qlora_save_dequantize: bool = option(False, "put the dequantised base in checkpoints too")
    base: str | None = option(None, _BASE, "NAME_OR_DIR")


@dataclass(frozen=True, kw_only=True)
class LoraPlusOptions(Options):
    title = "LoRA+"

    lora_plus_ratio: float | None = option(None, "train each adapter's B at X times --lr, such as 16", "X", above_zero)
    lora_plus_embedding_lr: float = option(1e-6, "and the embedding's adapter at X (default: 1e-6)", "X", above_zero)


@dataclass(frozen=True, kw_only=True)
class TrackerOptions(Options):
    title = "trackers"

    report_to: list[str] | None = option(
        None, "send what --json prints to these", choices=("wandb", "swanlab", "mlflow", "tensorboard", "none")
    )
    tracker_project: str | None = option(None, "their project, or MLflow's experiment (default: mindspeed-llm)", "NAME")
    run_name: str | None = option(None, "the run's name there (default: that of the --save folder)", "NAME")
    tracker_dir: str | None = option(None, "where they keep their files (default: --save, or else here)", "DIR")


@dataclass(frozen=True, kw_only=True)
class LayerOptions(Options):
    """They fill `LayerSettings`."""

    title = "layers"

    embed_layernorm: bool = option(False, "add a LayerNorm after the token embedding")
    embedding_multiplier_scale: float = option(1.0, "then multiply the embedding by X", "X", above_zero)
    output_multiplier_scale: float = option(1.0, "multiply the logits by X", "X", above_zero)
    output_logit_softcapping: float | None = option(None, "then cap them smoothly at X", "X", above_zero)
    output_layer_slice_num: int | None = option(None, "compute the head in N vocabulary slices", "N", positive)
    output_layer_memory_mib: float = option(
        256, "memory for the logits that exist at one time (default: 256)", "M", above_zero
    )


@dataclass(frozen=True, kw_only=True)
class MtpOptions(Options):
    title = "multi-token prediction, with --mtp-num-layers N"

    mtp_input: Literal["normed", "residual"] | None = option(
        None, "an MTP layer reads the hidden states after the final norm (the default), or before it"
    )
    mtp_mem_efficient_logits: bool = option(False, "keep none of their logits, as the fast path does anyway")


@dataclass(frozen=True, kw_only=True)
class IndexerOptions(Options):
    title = "sparse attention (--hf-model needs only the first)"

    indexer_loss_coeff: float | None = option(
        None, "train the indexer, with this weight on its loss (default: 1 with the next, or else 0)", "X", below(1e6)
    )
    enable_dsa_indexer: bool = option(False, "an indexer chooses the keys of MLA, as in DeepSeek-V3.2")
    index_topk: int | None = option(None, "keys for each query (default: 2048)", "N", positive)
    index_n_heads: int | None = option(None, "(default: 64)", "N", positive)
    index_head_dim: int | None = option(None, "(default: 128)", "N", positive)
    index_topk_freq: int | None = option(None, "N layers share one indexer's choice (default: 1)", "N", positive)
    index_skip_topk_offset: int | None = option(None, "from this layer on, counted from 1 (default: 2)", "N", positive)
    apply_rope_no_in_complex: bool = option(False, "the indexer's rope turns neighbouring pairs, as in GLM-5")


@dataclass(frozen=True, kw_only=True)
class MemoryOptions(Options):
    """They fill `MemorySettings`."""

    title = "saving memory"

    reuse_fp32_param: bool = option(False, "keep only the low 16 bits of each master weight beside the bf16 one")
    swap_optimizer: bool = option(False, "keep Adam's state and the master weights in pinned host memory")
    swap_optimizer_times: int | None = option(None, "stream them through in N pieces (default: 16)", "N", not_negative)
    recompute_activation_function: bool = option(False, "do not keep the MLP's activation for backward")
    recompute_activation_function_num_layers: int | None = option(
        None, "only in N layers of each stage", "N", not_negative
    )
    recompute_norm: bool = option(False, "do not keep the norms' outputs for backward")
    recompute_norm_num_layers: int | None = option(None, "only in N layers of each stage", "N", not_negative)
    moe_zero_memory: Literal["disable", "level0", "level1"] | None = option(
        None, "keep less of the experts' activations, and make them again in backward"
    )
    swap_attention: bool = option(False, "offload attention's activations to the host until backward")
    mla_swap_core_attn_out: bool = option(False, "offload the output of MLA's attention to the host until backward")
    enable_recompute_layers_per_pp_rank: bool = option(
        False, "--recompute-num-layers counts on each pipeline rank, not in each virtual stage"
    )


@dataclass(frozen=True, kw_only=True)
class OverlapOptions(Options):
    """They fill `OverlapSettings`."""

    title = "hiding communication"

    moe_alltoall_overlap_comm: bool = option(False, "run MoE's all-to-all in chunks, behind the experts' matmuls")
    moe_fb_overlap: bool = option(False, "the same")
    use_ascend_mc2: bool = option(False, "overlap tensor parallelism's collectives with their matmuls")
    use_ascend_coc: bool = option(False, "the same, in chunks")
    coc_parallel_num: int | None = option(None, "the number of those chunks", "N", positive)
    gemm_gradient_accumulation_fusion: bool = option(False, "add the experts' weight gradients inside their matmul")


@dataclass(frozen=True, kw_only=True)
class PromptOptions(Options):
    title = "prompts"

    prompt: list[str] | None = option(
        None, "may be repeated; without any, `chat` reads your turns", "TEXT", repeats=True
    )
    prompt_file: str | None = option(None, "text with a prompt a line, or records with `prompt` or `messages`", "FILE")
    chat: bool = option(False, "apply the chat template, as `chat` does")
    system: str | None = option(None, "a chat's system message", "TEXT")
    tools: str | None = option(None, "the tools that a chat's model may call: a JSON list, or a file of it", "FILE")


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Options):
    title = "comparing"

    answers: int = option(4, "show the models' answers to N of the records (default: 4)", "N", not_negative)
    original_base: bool = option(True, "for QLoRA: leave out the base as it was before quantising, if it does not fit")


@dataclass(frozen=True, kw_only=True)
class DecodingOptions(Options):
    """They fill `Decoding`, which checks their ranges."""

    title = "decoding (greedy, unless one of the three after the first is given)"

    max_new_tokens: int | None = option(
        None, f"(default: {Decoding.max_new_tokens}; {CHAT_TOKENS} in a chat)", "N", int
    )
    temperature: float | None = option(None, "sample, with the logits divided by X; 0 is greedy", "X", float)
    top_k: int | None = option(None, "sample among the N likeliest tokens", "N", int)
    top_p: float | None = option(None, "sample among the likeliest tokens whose chances reach P", "P", float)
    repetition_penalty: float | None = option(None, "above 1, lowers tokens that have occurred", "X", float)
    num_beams: int | None = option(None, "search with N beams", "N", int)
    length_penalty: float | None = option(None, "a beam's score is divided by its length to this power", "X", float)
    stop: list[str] | None = option(None, "end before this text; may be repeated", "TEXT", repeats=True)


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    title = "benchmarks, in place of --data-path"

    task: list[str] | None = option(
        None, "lm-evaluation-harness's tasks, or YAML files of your own", "NAME", extends=True
    )
    task_path: str | None = option(None, "a folder with more tasks", "DIR")
    num_fewshot: int | None = option(None, "examples before each question (default: the task's)", "N", not_negative)
    limit: int | None = option(None, "only the first N questions of each task", "N", positive)
    apply_chat_template: bool = option(False, "put the questions as chat turns")
    confirm_run_unsafe_code: bool = option(False, "allow tasks that run what the model writes")


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    title = "export"

    load: str = required("the --save folder of a run, in any layout", "DIR")
    output: str = required("a new or empty folder", "DIR")
    adapter: bool = option(False, "write a PEFT adapter, not a merged model")
    merge_onto: Literal["trained", "original"] | None = option(
        None, "for QLoRA: the dequantised base that was trained against (the default), or the original one"
    )
    dtype: Literal["fp32", "bf16", "fp16"] | None = option(None, "(default: as trained)")
    ckpt_step: int | str | None = option(
        None,
        "an iteration, or `best` (default: the newest)",
        "N",
        lambda text: text if text == "best" else positive(text),
    )
    max_shard_mib: float = option(2048, "the size of a file (default: 2048)", "M", up_to(2**30))
    base: str | None = option(None, _BASE, "NAME_OR_DIR")
    hf_model: str | None = option(
        None, "for MindSpeed-LLM's checkpoints: the config.json and the tokenizer", "NAME_OR_DIR"
    )


type Groups = tuple[type[Options], ...]

# What every command that builds a model takes, beside Megatron's flags.
FOR_TEXT: Groups = (
    LaunchOptions,
    RunOptions,
    CheckpointOptions,
    DataParallelOptions,
    PipelineOptions,
    ContextOptions,
    AdapterOptions,
    LoraPlusOptions,
    TrackerOptions,
    LayerOptions,
    MtpOptions,
    IndexerOptions,
    MemoryOptions,
    OverlapOptions,
)
FOR_SAMPLES: Groups = (SampleOptions, *dict.fromkeys(group for each in OBJECTIVES.values() for group in each.groups))
# And what only some of them take.
BY_COMMAND: dict[str, Groups] = {
    "evaluate": (TaskOptions,),
    "generate": (PromptOptions, DecodingOptions),
    "chat": (PromptOptions, DecodingOptions),
    "compare": (CompareOptions, DecodingOptions),
}
