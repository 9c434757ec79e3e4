"""What becomes of each of MindSpeed-LLM's flags. `scripts/update_migration.py` writes the docs' tables from this.

A flag that takes a value, and that Megatron lacks, is written with `=` and its type or its choices.
"""

from dataclasses import dataclass
from enum import Enum

from mindspeed_llm.objectives import DataKind


class Treatment(Enum):
    KEPT = "kept"  # Megatron or we have it, under the same name.
    ADOPTED = "adopted"  # Ours too. A tool that has no use for it still takes it.
    TRANSLATED = "translated"
    IDLE = "no effect"
    HUNGRY = "no effect, more memory"
    REFUSED = "refused"


_KEPT = {
    "The model": """
        num-layers hidden-size ffn-hidden-size num-attention-heads kv-channels group-query-attention num-query-groups
        max-position-embeddings position-embedding-type use-rotary-position-embeddings rotary-base rotary-percent
        normalization norm-epsilon qk-layernorm swiglu squared-relu disable-bias-linear add-qkv-bias
        untie-embeddings-and-output-weights vocab-size padded-vocab-size make-vocab-size-divisible-by
        attn-logit-softcapping output-logit-softcapping embed-layernorm embedding-multiplier-scale
        output-multiplier-scale output-layer-slice-num multi-latent-attention q-lora-rank kv-lora-rank qk-head-dim
        qk-pos-emb-head-dim v-head-dim attention-softmax-in-fp32 use-mcore-models""",
    "Experts": """
        num-experts moe-router-topk moe-ffn-hidden-size moe-layer-freq moe-shared-expert-intermediate-size
        moe-router-score-function moe-router-pre-softmax moe-router-topk-scaling-factor moe-router-num-groups
        moe-router-group-topk moe-router-enable-expert-bias moe-router-dtype moe-aux-loss-coeff moe-input-jitter-eps
        moe-expert-capacity-factor moe-pad-expert-input-to-capacity moe-grouped-gemm""",
    "The layout": """
        tensor-model-parallel-size pipeline-model-parallel-size expert-model-parallel-size expert-tensor-parallel-size
        context-parallel-size context-parallel-algo ulysses-degree-in-cp sequence-parallel num-layer-list
        num-layers-per-virtual-pipeline-stage use-distributed-optimizer overlap-grad-reduce overlap-param-gather
        recompute-granularity recompute-method recompute-num-layers distributed-backend distributed-timeout-minutes""",
    "Training": """
        seq-length micro-batch-size global-batch-size train-iters seed bf16 fp16 lr min-lr lr-decay-style
        lr-decay-iters lr-warmup-fraction lr-warmup-iters weight-decay clip-grad adam-beta1 adam-beta2 adam-eps
        initial-loss-scale init-method-std attention-dropout hidden-dropout calculate-per-token-loss stage dpo-beta
        dpo-loss-type dpo-label-smoothing no-check-for-nan-in-loss-and-grad manual-gc manual-gc-interval""",
    "Megatron's kernels": """
        use-flash-attn no-masked-softmax-fusion no-gradient-accumulation-fusion no-rope-fusion no-bias-dropout-fusion
        no-bias-swiglu-fusion no-bias-gelu-fusion""",
    "Data": """
        data-path split tokenizer-model vocab-file merge-file json-keys map-keys workers num-workers pack no-shuffle
        padded-samples reset-attention-mask reset-position-ids attention-mask-type""",
    "Adapters": "lora-r lora-alpha lora-target-modules lora-load qlora qlora-save-dequantize",
    "Checkpoints and logs": """
        load save save-interval finetune no-load-optim no-load-rng no-save-optim no-save-rng exit-on-missing-checkpoint
        no-shared-storage log-interval log-throughput eval-interval eval-iters tensorboard-dir profile
        profile-step-start profile-step-end""",
    "`inference.py`": "temperature top-k top-p",
    "`preprocess_data.py`": "input output-prefix",
    "`convert_ckpt_v2.py`": """
        load-model-type save-model-type load-dir save-dir target-tensor-parallel-size
        target-pipeline-parallel-size target-expert-parallel-size params-dtype qlora-nf4 save-lora-to-hf""",
}

_ADOPTED = {
    "Saving memory": """
        reuse-fp32-param swap-optimizer swap-optimizer-times recompute-activation-function
        recompute-activation-function-num-layers recompute-norm recompute-norm-num-layers moe-zero-memory
        swap-attention mla-swap-core-attn-out enable-recompute-layers-per-pp-rank""",
    "Multi-token prediction": "mtp-num-layers mtp-loss-scaling-factor mtp-mem-efficient-logits",
    "Sparse attention": """
        enable-dsa-indexer index-topk index-n-heads index-head-dim indexer-loss-coeff index-topk-freq
        index-skip-topk-offset apply-rope-no-in-complex""",
    "Hiding communication": """
        moe-alltoall-overlap-comm moe-fb-overlap use-ascend-mc2 use-mc2 use-ascend-coc coc-parallel-num
        gemm-gradient-accumulation-fusion""",
}

_TRANSLATED = {
    "tokenizer-type": "`PretrainedFromHF` is `HuggingFaceTokenizer`; `MagistralTokenizer` reads a `tekken.json`",
    "tokenizer-name-or-path=text": "`--tokenizer-model`",
    "spec": "[these specs](#models) give way to our layers, which follow the other flags",
    "transformer-impl": "`local`, where TransformerEngine is not installed",
    "ckpt-format": "beside MindSpeed-LLM's own flags, `torch` is `torch_dist`, which resumes in any layout",
    "enable-hf2mg-convert": "`--load` is `--hf-model`, read directly",
    "model-type-hf=text": "checked against `config.json`",
    "enable-mg2hf-convert": "each checkpoint is also exported to `mg2hf_iteration<N>`, while training goes on",
    "hf-save-dir=text": "where those go, in place of `--save`",
    "hf-cfg-dir=text": "the config that they get",
    "only-convert-last-checkpoint": "only the last is exported",
    "noop-layers=text": "they are taken off `--num-layers`, and their stages are shorter",
    "gelu-tanh": "a gated feed-forward block with the tanh form of GELU",
    "post-norm": "a norm after each attention and feed-forward block",
    "add-rmsnorm-offset": "`--apply-layernorm-1p`",
    "input-embeds-norm": "`--embedding-multiplier-scale`, with the root of the hidden size",
    "query-pre-attn-scalar=float": "attention scores are divided by its root",
    "add-dense-bias": "a bias on the attention's output projection",
    "sliding-window=int": "each token sees that many, itself included",
    "interleave-sliding-window=int": "the same in the first layer, and in every second one",
    "partial-rotary-factor=float": "`--rotary-percent`",
    "rope-scaling-type=text": "`llama3`, `yarn` or `longrope`; `plm` is plain RoPE",
    "rope-scaling-factor": "the factor of `llama3` or `yarn`",
    "original-max-position-embeddings": "the length that either stretches",
    "rope-scaling-original-max-position-embeddings=int": "the same, also for `longrope`",
    "short-factor=text long-factor=text": "the divisors of `longrope`, up to that length and past it",
    "longrope-freqs-type=mul|outer": "either gives the same angles",
    "full-attention-interval=int": "every Nth layer has gated attention, and the others Gated DeltaNet",
    "linear-num-key-heads linear-num-value-heads linear-key-head-dim linear-value-head-dim": "Gated DeltaNet's heads",
    "mamba-d-conv=int": "the width of its convolution",
    "fc-type=up_down|gate_up|gate_up_down": "checked against the activation: `up_down` has no gate",
    "low-freq-factor=float high-freq-factor=float": "the band of `llama3`",
    "beta-fast=float beta-slow=float": "the band of `yarn`",
    "rope-scaling-mscale=float rope-scaling-mscale-all-dim=float": "`--mscale` and `--mscale-all-dim`",
    "first-k-dense-replace=int": "a pattern for `--moe-layer-freq`",
    "moe-intermediate-size=int": "`--moe-ffn-hidden-size`",
    "n-shared-experts=int": "`--moe-shared-expert-intermediate-size`, that many times an expert's",
    "shared-expert-gate": "`--moe-shared-expert-gate`",
    "norm-topk-prob": "the chosen experts' weights sum to 1",
    "seq-aux": "`--moe-router-load-balancing-type seq_aux_loss`",
    "moe-router-load-balancing-type": (
        "`softmax_topk` is `none` and `pai_megatron_aux_loss` is `aux_loss`, each with the softmax first and without "
        "groups or a factor; `group_limited_greedy` is DeepSeek-V2's routing; `noaux_tc` is `none`"
    ),
    "moe-token-dispatcher-type": "`alltoall_seq` is `alltoall`",
    "router-gating-in-fp32 topk-softmax-in-fp32": "`--moe-router-dtype fp32`",
    "moe-tp-extend-ep": "`--expert-tensor-parallel-size 1`, with TP times EP expert ranks",
    "recompute-mla-up-proj": "`--recompute-modules mla_up_proj`",
    "o2-gradient": "`--grad-reduce-in-bf16`",
    "npu-deterministic": "`--deterministic-mode`, and `HCCL_DETERMINISTIC`",
    "profile-save-path=text": "traces go to `torch_profile` in that folder",
    "profile-ranks": "-1 is every rank",
    "handler-name=text": "says whether the records are text, samples or pairs",
    "is-instruction-dataset": "`--stage sft`",
    "is-pairwise-dataset": "`--stage dpo`",
    "prompt-type=text prompt-type-path=text": "a chat format by name, built in or from your `templates.json`",
    "enable-thinking=true|false|none": "whether `qwen3` trains its reasoning block, drops it, or leaves it as it is",
    "append-eod": "each record ends with the end-of-text token; with `--handler-name`, only if you give this",
    "neat-pack": "`--pack`, which always keeps samples apart",
    "dataloader-type": "for samples, either kind is a new order in each epoch",
    "task=texts": "for `inference.py`: `greedy`, `do_sample`, `beam_search` or `chat`",
    "max-new-tokens=int max-length=int": "the longest answer",
    "hf-chat-template": "`--chat`, or `--apply-chat-template`",
    "no-chat-template": "plain text, which is the default",
    "history-turns=int": "the exchanges that a chat remembers",
    "add-eos-token=texts": "`--stop`",
    "task-data-path=texts": "local files of `mmlu`, `mmlu_ppl`, `cmmlu`, `ceval`, `boolq` or `gsm8k`",
    "eval-language=en|zh": "the language of the word that asks for the answer",
    "evaluation-batch-size=int": "`--micro-batch-size`",
    "max-eval-samples=int": "`--limit`",
}

_IDLE = {
    "We choose each device's kernels": """
        use-fused-swiglu use-fused-rmsnorm use-fused-rotary-pos-emb use-fused-ring-attention-update moe-permute-fusion
        use-fused-moe-token-permute-and-unpermute mla-fa-without-pad mla-mm-split enable-mla-absorb shape-order
        lora-fusion coc-fused-kernel use-triton-gdn""",
    "They tune communication": """
        moe-permutation-async-comm moe-allgather-overlap-comm use-cp-send-recv-overlap cp-window-size
        mla-up-proj-tp-overlap hccl-op-mode hccl-group-buffer disable-gloo-group recompute-in-advance""",
    "They tune a feature that is refused, or another flag here": """
        use-sparse-flash-attn use-fused-lightning-indexer use-fused-lightning-indexer-loss use-fused-mhc
        use-triton-mhc""",
    "Samples are never padded": """
        no-pad-to-seq-lengths variable-seq-lengths pad-to-multiple-of tokenizer-padding-side""",
    "The loss is always computed in pieces": "loss-compute-mode loss-chunk-size",
    "Gated DeltaNet has chunks of 64 tokens, and no expansion": "mamba-chunk-size mamba-expand",
    "Gated attention never has a spare QKV matrix": "no-enable-linear-qkv",
    "A norm's offset is always added in fp32": "rmsnorm-weight-in-fp32",
    "The indexer's Hadamard rotation changes no score, so we never apply it": "no-use-sparse-c8-indexer",
    "Each MTP layer runs once, with an indexer of its own": "index-share-for-mtp-iteration",
    "Norms are computed in fp32, and their weights have fp32 master copies": "init-norm-weight-in-fp32",
    "Adapters are always saved alone": "lora-ckpt-filter",
    "Generation always has a cache": "use-kv-cache",
    "Nothing is converted, and the token cache goes by content": "mg-save-dir overwrite-cache",
    "Transformers has one tokenizer for each model": "tokenizer-not-use-fast",
    "They tune the NPU's profiler": """
        profile-level profile-record-shapes profile-with-cpu profile-with-stack profile-with-memory""",
}

_HUNGRY = {"Adam's state stays in fp32; `--swap-optimizer` takes it off the device": "o2-optimizer"}

_REFUSED = {
    "is a benchmark aid, with which the loss means nothing": "fix-router fix-sub-seq-length",
    "asks for dualpipev, a pipeline schedule that is not supported": "schedules-method",
    "is for DeepSeek-V4, which is not supported": """
        compress-ratios compress-rope-theta enable-mhc hc-mult kv-compress max-batch-size n-hash-layers o-groups
        o-lora-rank original-seq-len rope-factor sliding-window-size swiglu-limit mtp-spec""",
    "is for LongCat, which is not supported": "enable-mla-scale-kv-lora enable-mla-scale-q-lora num-zero-experts",
    "is for Phi-3.5-MoE, which is not supported": "long-mscale short-mscale add-output-layer-bias",
    "is for ChatGLM, which is not supported": "use-glm-rope",
    "splits weights along both axes, which is not supported": "tp-2d tp-x tp-y",
    "is for the tool that splits a model between edge and cloud, which we lack": """
        load-dir-cloud load-dir-edge save-dir-cloud save-dir-edge merge-stages middle-ranks middle-stages split-rank""",
    "is for MindSpeed's fp8 kernels, which we lack": "fp8-format fp8-recipe",
    "changes DPO in a way that is not supported": "pref-ftx ref-model",
    "weighs a balance loss that is not supported": "moe-device-level-aux-loss-coeff moe-comm-aux-loss-coeff",
}


@dataclass(frozen=True)
class Flag:
    """`remark` is a kept flag's subject, what a translated one becomes, or the reason."""

    name: str
    treatment: Treatment
    remark: str
    takes: str


def _flags() -> dict[str, Flag]:
    groups = [(Treatment.TRANSLATED, remark, names) for names, remark in _TRANSLATED.items()]
    tables = {Treatment.KEPT: _KEPT, Treatment.IDLE: _IDLE, Treatment.HUNGRY: _HUNGRY, Treatment.REFUSED: _REFUSED}
    tables[Treatment.ADOPTED] = _ADOPTED
    groups += [(treatment, remark, names) for treatment, table in tables.items() for remark, names in table.items()]
    return {
        f"--{name}": Flag(f"--{name}", treatment, remark, takes)
        for treatment, remark, names in groups
        for name, _, takes in (word.partition("=") for word in names.split())
    }


FLAGS = _flags()
# What older scripts call some of them.
OLDER_NAMES = {
    "--multi-head-latent-attention": "--multi-latent-attention",
    "--qk-nope-head-dim": "--qk-head-dim",
    "--qk-rope-head-dim": "--qk-pos-emb-head-dim",
    "--cp-attention-mask-type": "--attention-mask-type",
    "--use-mc2": "--use-ascend-mc2",
    "--n-group": "--moe-router-num-groups",
    "--topk-group": "--moe-router-group-topk",
    "--routed-scaling-factor": "--moe-router-topk-scaling-factor",
    "--rope-scaling-beta-fast": "--beta-fast",
    "--rope-scaling-beta-slow": "--beta-slow",
}

# The values that Megatron's flags lack. Each is translated, or refused for the reason given.
VALUES: dict[str, dict[str, str | None]] = {
    "--tokenizer-type": {"PretrainedFromHF": None, "MagistralTokenizer": None},
    "--moe-token-dispatcher-type": {"alltoall_seq": None},
    "--moe-router-load-balancing-type": {
        **dict.fromkeys(("softmax_topk", "pai_megatron_aux_loss", "group_limited_greedy", "noaux_tc")),
        "sparsemixer_topk": "It is Phi-3.5-MoE's; choose another model",
    },
    "--position-embedding-type": {
        "alibi": "For BLOOM, leave it out and give --hf-model",
        "deepseek4": "It is DeepSeek-V4's; choose another model",
    },
}
SPEC_PACKAGE = "mindspeed_llm.tasks.models.spec."
SPECS = (
    *("qwen3_spec", "deepseek_spec", "gemma2_spec", "qwen2_moe_spec"),
    *("qwen3_next_spec", "bailing_spec", "minimax_spec", "plm_spec"),
)
SCHEDULE = "--schedules-method"
# For `--model-type-hf`, the model_type that config.json may have. Our own names are accepted too.
MODEL_TYPES = {
    "llama2": ("llama", "mistral", "qwen2"),
    "magistral": ("mistral", "mistral3"),
    "qwen25": ("qwen2",),
    "qwen3-moe": ("qwen3_moe",),
    "deepseek2": ("deepseek_v2",),
    "deepseek2-lite": ("deepseek_v2",),
    "deepseek3": ("deepseek_v3",),
    "deepseek32": ("deepseek_v32",),
    "glm45": ("glm4_moe",),
    "glm45-air": ("glm4_moe",),
    "glm5": ("glm_moe_dsa",),
    "qwen3-next": ("qwen3_next",),
    "bailing_mini": ("bailing_moe",),
    "HYV3": ("hy_v3",),
    "phi3.5": ("phi3",),
    "seed-oss": ("seed_oss",),
}
HANDLERS: dict[str, DataKind] = {
    "GeneralPretrainHandler": "text",
    "AlpacaStyleInstructionHandler": "samples",
    "SharegptStyleInstructionHandler": "samples",
    "OpenAIInstructionHandler": "samples",
    "AlpacaStylePairwiseHandler": "pairs",
    "SharegptStylePairwiseHandler": "pairs",
}
