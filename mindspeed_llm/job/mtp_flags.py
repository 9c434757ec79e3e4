"""Whether a job builds multi-token prediction (MTP) layers. Only full training on tokens does."""

from mindspeed_llm import objectives
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.job import fsdp_flags
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.idle import no_effect
from mindspeed_llm.job.resume import Start
from mindspeed_llm.models.architecture import Architecture

_FLAGS = ("mtp_num_layers", "mtp_loss_scaling_factor", "mtp_input")


def before_the_model(arguments: Arguments, start: Start, hf_model: HfModel | None, *, trains: bool) -> None:
    """Before its architecture is adopted."""
    args, stored = arguments.args, start.record.architecture if start.record else {}
    if not trains:
        if unused := [arguments.flag(name) for name in _FLAGS if arguments.forget(name)]:
            arguments.tell(no_effect(unused, "training"))
    elif args.mtp_num_layers and start.record and not stored.get("mtp_num_layers"):
        raise UserError(f"--mtp-num-layers: the checkpoint in {args.load} has no MTP layers. Leave the flag out.")
    elif args.mtp_num_layers and hf_model:
        hf_model.include_mtp(args.mtp_num_layers)
        if not start.checkpoint and (stated := hf_model.stated_mtp_layers) is not None and stated < args.mtp_num_layers:
            arguments.tell(
                f"warning: the config of {hf_model.name} has {stated} MTP layer(s), so its files may lack the weights "
                f"for --mtp-num-layers {args.mtp_num_layers}."
            )
    elif not args.mtp_num_layers and start.rank_files and start.rank_files.mtp_layers and not start.record:
        arguments.tell("note: the checkpoint's MTP layers are left out. --mtp-num-layers trains and keeps them.")


def settle(arguments: Arguments, start: Start, *, trains: bool, has_adapters: bool) -> None:
    args, asked = arguments.args, arguments.config.given.get("mtp_num_layers")
    obstacle = (
        "adapters" if has_adapters else trains and not objectives.of(args).predicts_tokens and f"--stage {args.stage}"
    )
    if trains and asked and asked.value and obstacle:
        raise UserError(f"--mtp-num-layers does not work with {obstacle}. Leave it out.")
    is_declined = bool(asked and not asked.value)
    if args.mtp_num_layers and trains and (obstacle or is_declined):
        if start.continues:
            raise UserError("--mtp-num-layers 0 would drop layers from a run that goes on. Add --finetune.")
        arguments.tell(
            "note: the checkpoint's MTP layers are left out of this run. Its export has a Hugging Face base's "
            "original ones, or none."
        )
    if not (args.mtp_num_layers and trains) or obstacle or is_declined:
        if arguments.forget("mtp_input"):
            arguments.tell(no_effect(["--mtp-input"], "--mtp-num-layers"))
        if args.mtp_mem_efficient_logits:
            arguments.tell(no_effect(["--mtp-mem-efficient-logits"], "MTP layers"))
        args.mtp_num_layers = args.mtp_input = None
        return
    _check(arguments)
    if args.mtp_mem_efficient_logits and args.fast_path and not args.use_mup:
        arguments.tell("note: --mtp-mem-efficient-logits has nothing to save: the fused head keeps no logits.")
    args.mtp_input = args.mtp_input or "normed"


def _check(arguments: Arguments) -> None:
    args = arguments.args
    clashes = {
        "--spec": args.spec,
        "--transformer-impl": args.transformer_impl != "local",
        "a norm after the embedding": args.embed_layernorm,
        arguments.spelt("position_embedding_type"): args.position_embedding_type not in ("rope", "none"),
        "layers that share keys or embeddings": Architecture.of(vars(args) | {"vocab_size": 0}).cargo(
            1, sequence_parallel=False
        ),
        "--pipeline-model-parallel-layout": args.pipeline_model_parallel_layout,
        "--account-for-loss-in-pipeline-split": args.account_for_loss_in_pipeline_split,
        "FSDP": fsdp_flags.is_on(args),
    }
    if clash := next(filter(clashes.get, clashes), None):
        raise UserError(f"--mtp-num-layers does not work with {clash}. Leave one out.")
