"""Sparse attention's flags: the indexer's sizes, and whether it is trained."""

from argparse import Namespace

from mindspeed_llm import objectives
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.options import IndexerOptions
from mindspeed_llm.job.resume import Start
from mindspeed_llm.peft.settings import AdapterSettings

_SIZES = {"index_topk": "top_k", "index_n_heads": "heads", "index_head_dim": "head_size"}
_DEFAULTS = {"top_k": 2048, "heads": 64, "head_size": 128, "interleaved": False}
_SHARING = "index_topk_freq", "index_skip_topk_offset"
_LATENT_EPSILON = 1e-6


def is_sparse(args: Namespace) -> bool:
    """Whether some micro-batch may run the indexer."""
    return bool(args.indexer and (args.indexer_loss_coeff or args.seq_length > args.indexer["top_k"]))


def borrowing_layers(args: Namespace) -> set[int]:
    """Each takes its keys from the layer before it, so no pipeline stage may begin with one."""
    return {number for number, is_own in enumerate(args.indexer["layers"]) if not is_own} if is_sparse(args) else set()


def before_the_model(arguments: Arguments, hf_model: HfModel | None) -> None:
    """No weight depends on the number of keys, so a flag may change it."""
    if (top_k := arguments.args.index_topk) and hf_model and (indexer := hf_model.architecture.get("indexer")):
        hf_model.architecture = hf_model.architecture | {"indexer": indexer | {"top_k": top_k}}


def settle_model(arguments: Arguments, start: Start, hf_model: HfModel | None) -> None:
    """Once the architecture is adopted."""
    args, given = arguments.args, list(filter(arguments.given, IndexerOptions.names()))
    if not args.indexer and args.enable_dsa_indexer and not (hf_model or start.record):
        _from_flags(arguments)
    if not args.indexer:
        if asking := [name for name in given if getattr(args, name)]:
            cure = "this model has no indexer" if hf_model or start.record else "it needs --enable-dsa-indexer"
            raise UserError(f"{arguments.flag(asking[0])} would be ignored: {cure}. Leave it out.")
        return
    if args.index_topk and not start.continues:
        args.indexer = args.indexer | {"top_k": args.index_topk}
    for name, stated in _stated(args).items():
        if args.indexer[stated[0]] != stated[1]:
            raise UserError(
                f"{arguments.spelt(name)} contradicts the model, whose indexer has {stated[0]} "
                f"{args.indexer[stated[0]]}. Leave the flag out."
            )


def _stated(args: Namespace) -> dict[str, tuple[str, object]]:
    """By flag, the indexer's field and its value."""
    found: dict[str, tuple[str, object]] = {name: (field, getattr(args, name)) for name, field in _SIZES.items()}
    found["apply_rope_no_in_complex"] = "interleaved", True
    found |= dict.fromkeys(_SHARING, ("layers", _owners(args)))
    return {name: each for name, each in found.items() if getattr(args, name)}


def _owners(args: Namespace) -> list[int]:
    period, offset = args.index_topk_freq or 1, args.index_skip_topk_offset or 2
    return [int(max(number - offset, 0) % period == 0) for number in range(1, args.num_layers + 1)]


def _from_flags(arguments: Arguments) -> None:
    args = arguments.args
    if not (args.multi_latent_attention and args.q_lora_rank and args.qk_layernorm):
        raise UserError("--enable-dsa-indexer needs --multi-latent-attention, --q-lora-rank and --qk-layernorm.")
    args.indexer = _DEFAULTS | {"layers": _owners(args)} | dict(_stated(args).values())
    if args.indexer["head_size"] < args.qk_pos_emb_head_dim:
        raise UserError("--index-head-dim must hold the --qk-pos-emb-head-dim features that rope turns. Raise it.")
    if not arguments.given("attention_latent_norm_epsilon"):
        args.attention_latent_norm_epsilon = _LATENT_EPSILON
        if args.layernorm_epsilon != _LATENT_EPSILON:
            arguments.tell(f"note: as in transformers, --attention-latent-norm-epsilon is {_LATENT_EPSILON}.")


def settle_loss(arguments: Arguments, start: Start, adapter: AdapterSettings | None, *, trains: bool) -> None:
    """Once a continued run has inherited its settings."""
    args = arguments.args
    if not args.indexer:
        return
    obstacle = "adapters" if adapter else trains and not objectives.of(args).predicts_tokens and f"--stage {args.stage}"
    if trains and obstacle and args.indexer_loss_coeff:
        raise UserError(f"--indexer-loss-coeff does not work with {obstacle}: the indexer is frozen. Leave it out.")
    if obstacle or not trains:
        args.indexer_loss_coeff = 0.0
    elif args.indexer_loss_coeff is None:
        args.indexer_loss_coeff = float(args.enable_dsa_indexer)
        if not args.indexer_loss_coeff and is_sparse(args):
            arguments.tell("note: the indexer stays frozen. --indexer-loss-coeff 1 trains it with the model.")
    stored = start.record.training["indexer_loss_coeff"] if start.record and start.continues else None
    if stored is not None and bool(stored) != bool(args.indexer_loss_coeff):
        raise UserError(
            f"{arguments.spelt('indexer_loss_coeff')} would {'freeze' if stored else 'train'} the indexer of a run "
            "that goes on. Leave it out, or start a new run with --load, --finetune and another --save."
        )
    if args.indexer_loss_coeff and args.tensor_model_parallel_size > 1:  # The loss needs all of a token's heads.
        args.sequence_parallel = True
    clashes = {
        "--attention-dropout": trains and args.attention_dropout,
        "--lora-dropout on kv_b_proj": trains and adapter and adapter.dropout and "kv_b_proj" in adapter.targets,
        "--window-size": args.window_size,
        "--attn-logit-softcapping": args.attn_logit_softcapping,
        "--qk-clip": args.qk_clip,
        "--fp8-format": args.fp8,
    }
    if is_sparse(args) and (clash := next(filter(clashes.get, clashes), None)):
        raise UserError(f"sparse attention does not work with {clash}. Leave it out, or set it to 0.")
