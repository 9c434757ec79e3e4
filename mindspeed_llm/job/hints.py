"""What to say about a flag that we do not have."""

import difflib
from collections.abc import Collection

# Our flag, what to add to its name, and the flags of TRL and LLaMA-Factory that ask for the same.
_OURS = (
    ("--hf-model", "", "model-name-or-path"),
    ("--data-path", "", "dataset dataset-name dataset-dir train-file"),
    ("--data-path", ", or in Python data=", "train-dataset"),
    ("--valid-data-path", "", "eval-dataset validation-file"),
    ("--disable-bias-linear", " to remove the biases, which are there by default", "add-bias-linear"),
    ("--split", ", as in 90,10,0", "val-size"),
    ("--json-keys", "", "dataset-text-field"),
    ("--chat-template", " for a Jinja file; the default is the tokenizer's", "template chat-template-path"),
    ("--seq-length", "", "max-length max-seq-length cutoff-len"),
    ("--pack", "", "packing neat-packing"),
    ("--workers", "", "dataset-num-proc preprocessing-num-workers"),
    ("--epochs", "", "num-train-epochs"),
    ("--micro-batch-size", "", "per-device-train-batch-size"),
    ("--eval-micro-batch-size", "", "per-device-eval-batch-size"),
    (
        "--global-batch-size",
        ", which is the micro-batch size times the data-parallel ranks times the accumulation steps",
        "gradient-accumulation-steps",
    ),
    ("--lr", "", "learning-rate"),
    ("--lr-decay-style", "", "lr-scheduler-type"),
    ("--lr-warmup-iters", "", "warmup-steps"),
    ("--lr-warmup-fraction", "", "warmup-ratio"),
    ("--clip-grad", "", "max-grad-norm"),
    ("--adam-eps", "", "adam-epsilon"),
    ("--optimizer", "", "optim"),
    ("--recompute-granularity", " full --recompute-method uniform --recompute-num-layers 1", "gradient-checkpointing"),
    ("--use-distributed-optimizer", ", or --use-megatron-fsdp", "deepspeed fsdp"),
    ("--lora-r", "", "lora-rank"),
    ("--lora-r", " for LoRA; without it, all weights are trained", "use-peft finetuning-type"),
    ("--lora-target-modules", "", "lora-target"),
    ("--lora-plus-ratio", "", "loraplus-lr-ratio"),
    ("--lora-plus-embedding-lr", "", "loraplus-lr-embedding"),
    ("--lora-load", "", "adapter-name-or-path"),
    ("--qlora", "", "load-in-4bit quantization-bit"),
    ("--dpo-beta", ", --simpo-beta, --orpo-beta or --kto-beta, as --stage says", "beta pref-beta"),
    ("--dpo-loss-type", ", or --stage simpo, orpo or kto", "loss-type pref-loss"),
    ("--simpo-gamma", ", which is that ratio times --simpo-beta", "gamma-beta-ratio"),
    ("--kto-desirable-weight", "", "desirable-weight kto-chosen-weight"),
    ("--kto-undesirable-weight", "", "undesirable-weight kto-rejected-weight"),
    ("--stage", " dpo or kto alone: each keeps its reference's scores across epochs", "precompute-ref-log-probs"),
    ("--save", "", "output-dir"),
    ("--save", ", which resumes the checkpoint that it holds", "resume-from-checkpoint"),
    ("--output", "", "output-dir export-dir"),
    ("--save-interval", "", "save-steps"),
    ("--keep-last", "", "save-total-limit"),
    ("--keep-best", ", and then --ckpt-step best", "load-best-model-at-end metric-for-best-model"),
    ("--early-stopping-patience", "", "early-stopping-steps"),
    ("--eval-interval", "", "eval-steps"),
    ("--log-interval", "", "logging-steps"),
    ("--tensorboard-dir", "", "logging-dir"),
    ("--report-to", " swanlab", "use-swanlab"),
    ("--tracker-project", "", "project swanlab-project"),
    ("--run-name", "", "swanlab-run-name"),
)
MAX_STEPS = "--max-steps only stretches the learning-rate schedule here. --train-iters says how many steps to train."


def cure_for(flag: str, known: Collection[str], *, as_key: bool = False) -> str:
    flag = flag.replace("_", "-")

    def named(ours: str) -> str:
        return f"{ours.removeprefix('--').replace('-', '_')} ({ours})" if as_key else ours

    for ours, remark, others in _OURS:
        if flag.removeprefix("--") in others.split() and ours in known:
            return f"Use {named(ours)}{remark}."
    close = difflib.get_close_matches(flag, known, n=1, cutoff=0.75)
    return f"Did you mean {named(close[0])}?" if close else "See --help."
