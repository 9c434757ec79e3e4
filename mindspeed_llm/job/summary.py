"""The few lines that describe a run before it starts."""

from argparse import Namespace

from megatron.core.datasets.utils import Split

from mindspeed_llm import console, device, objectives
from mindspeed_llm.job.data_summary import counts_in_splits, describe_data, describe_mix, untrained_warning
from mindspeed_llm.job.job_data import Data
from mindspeed_llm.job.resume import Start
from mindspeed_llm.layers.attention import unsupported_attention_flag
from mindspeed_llm.peft.settings import AdapterSettings
from mindspeed_llm.training.interrupts import saves_on_ctrl_c


def print_summary(args: Namespace, start: Start, data: Data, adapter: AdapterSettings | None, *, trains: bool) -> None:
    counts = {flag: counts_in_splits(args, flag, data) if trains else None for flag in data.corpora}
    rows = [
        ("model", f"{args.num_layers} layers, hidden size {args.hidden_size}, vocabulary {args.vocab_size:,}"),
        ("weights", _weights(args, start)),
        *([("adapters", _adapters(adapter))] if adapter else []),
        *objectives.of(args).summary(args, has_adapters=adapter is not None),
        *(
            ("data", describe_data(corpus, data.samples.get(flag), counts[flag], in_full=args.verbose))
            for flag, corpus in data.corpora.items()
        ),
        *([("data", "mock tokens")] if args.mock_data else []),
        *([("mix", mix)] if (mix := describe_mix(args, start, data)) else []),
        ("layout", _layout(args)),
        ("compute", _compute(args)),
    ]
    if trains:
        length = f"{args.train_iters:,} steps" if args.train_iters else f"{args.train_samples:,} samples in steps"
        batch = f"{args.global_batch_size} x {args.seq_length} tokens"
        if data.rows:
            unit = f"packed rows of {args.seq_length} tokens" if args.pack else _unit(objectives.of(args).reads_pairs)
            batch = f"{args.global_batch_size} {unit}, out of {len(data.rows[Split.train]):,}"
            if objectives.of(args).reads_prompts:
                batch = f"{args.global_batch_size} completions, to some of {len(data.rows[Split.train]):,} prompts"
        rows.append(("training", f"{length} of {batch}, learning rate {args.lr:g}, {args.lr_decay_style} schedule"))
        rows.append(("saving", _saving(args) if args.save else "nothing; --save DIR would keep the result"))
        if patience := args.early_stopping_patience:
            rows.append(("stopping", f"early, once {patience} validation(s) in a row have not improved"))
    console.say("\n".join(f"{label:9}{text}".replace("\n", "\n" + " " * 9) for label, text in rows))
    for flag, corpus in data.corpora.items():
        if warning := untrained_warning(corpus, counts[flag]):
            console.say(warning)


def _saving(args: Namespace) -> str:
    times = {
        f"every {args.save_interval or 0:,} steps": args.save_interval,
        "at each best validation": args.keep_best,
        "on Ctrl-C": saves_on_ctrl_c(args),
        f"on {args.exit_signal.name}": args.exit_signal_handler,
    }
    earlier = ", ".join(filter(times.get, times))
    text = f"to {args.save}, {earlier + ' and ' if earlier else ''}at the end"
    if args.keep_last:
        text += f"; keeps the last {args.keep_last}" + " and the best" * args.keep_best
    return text if args.save_interval else f"{text}; --save-interval N saves every N steps too"


def _weights(args: Namespace, start: Start) -> str:
    if start.checkpoint is not None:
        place = f"{start.checkpoint.folder} at iteration {start.checkpoint.iteration}"
        return f"resuming from {place}" if start.continues else f"from {place}"
    if args.hf_model is None:
        return "random"
    return f"from {args.hf_model}" + (", with a new embedding layernorm" if args.embed_layernorm else "")


def _adapters(adapter: AdapterSettings) -> str:
    text = f"rank {adapter.rank}, alpha {adapter.alpha:g}, dropout {adapter.dropout:g}, on {' '.join(adapter.targets)}"
    return ", ".join([text, *adapter.variations(), *["over a 4-bit base"] * bool(adapter.quantization)])


def _unit(pairs: bool) -> str:
    return "pairs" if pairs else "samples"


def _layout(args: Namespace) -> str:
    sizes = {
        "data": args.data_parallel_size,
        "tensor and sequence" if args.sequence_parallel else "tensor": args.tensor_model_parallel_size,
        "pipeline": args.pipeline_model_parallel_size,
        "context": args.context_parallel_size,
        "expert": args.expert_model_parallel_size,
    }
    parts = [f"{name} parallel {size}" for name, size in sizes.items() if size > 1]
    if args.context_parallel_size > 1:
        parts.append(args.context_parallel_algo)
    if args.num_layer_list:
        parts.append(f"stages of {', '.join(map(str, args.num_layer_list))} layers")
    ranks = "1 rank" if args.world_size == 1 else f"{args.world_size} ranks"
    return ", ".join([f"{ranks} on {device.current().name}", *parts])


def _compute(args: Namespace) -> str:
    parts = ["bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"]
    if args.linear_fp8_format:
        parts.append("fp8 in LinearNoTP layers only")
    if not args.fast_path:
        parts.append("Megatron's own layers")
    elif args.spec or args.transformer_impl != "local":
        parts.append(f"fused head, with the layers of {'--spec' if args.spec else 'TransformerEngine'}")
    elif flag := unsupported_attention_flag(args):
        parts.append(f"fast path, with Megatron's own attention because of {flag}")
    else:
        parts.append("fast path")
    if args.micro_batch_tokens:
        parts.append(f"micro-batches of up to {args.micro_batch_tokens:,} tokens")
    return ", ".join(parts)
