"""Where each of a run's weights comes from: the base, the adapters and the reference."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from mindspeed_llm import objectives, sharing
from mindspeed_llm.checkpoint import new_rows
from mindspeed_llm.checkpoint.legacy.folder import RankFolder, has_rank_files
from mindspeed_llm.checkpoint.legacy.weights import RankAdapter, RankWeights
from mindspeed_llm.checkpoint.new_rows import NewRows
from mindspeed_llm.checkpoint.record import RUN_CONFIG, Checkpoint
from mindspeed_llm.checkpoint.sources import Source, Weights, fresh_factor, open_base, open_stored
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf.adapter_reading import PeftAdapter
from mindspeed_llm.hf.loading import HfWeights
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.model_flags import weights_of
from mindspeed_llm.job.resume import Start
from mindspeed_llm.layers.placement import Region
from mindspeed_llm.models.adapted import FactorReader
from mindspeed_llm.models.architecture import HEAD
from mindspeed_llm.peft.settings import EMBED_TOKENS, LM_HEAD, AdapterSettings

_NO_BASE = "adapters, and a --stage with a reference, start from trained weights. Give --hf-model or --load."

type LoadedAdapter = PeftAdapter | RankAdapter


def route_lora_load(arguments: Arguments) -> LoadedAdapter | None:
    """One of our checkpoints becomes --load --finetune. Anything else is MindSpeed-LLM's, or a PEFT adapter."""
    args = arguments.args
    if legacy := _mindspeed_adapter(arguments):
        return legacy
    if args.lora_load is None:
        return None
    if found := Checkpoint.find("--lora-load", args.lora_load):
        if not (found.record and found.record.adapter):
            raise UserError(
                f"--lora-load {args.lora_load} was trained in full, and has no adapters. Give it to --load."
            )
        if args.load and found.record.base and found.record.base["kind"] == HfWeights.kind:
            raise UserError(
                f"--lora-load {args.lora_load} was trained on a Hugging Face model, not on the checkpoint in --load. "
                "Leave out --load, or export the adapter with --adapter and give that."
            )
        args.base, args.load, args.finetune = args.base or args.load, args.lora_load, True
        return None
    adapter = PeftAdapter(args.lora_load)
    args.chat_template = args.chat_template or adapter.chat_template
    if not (args.hf_model or args.load):
        args.hf_model = adapter.base
    if adapter.tokenizer and not (args.tokenizer_model or args.tokenizer_type not in (None, "HuggingFaceTokenizer")):
        args.tokenizer_type, args.tokenizer_model = "HuggingFaceTokenizer", adapter.tokenizer
    return adapter


def _may_be_mindspeeds(folder: Path) -> bool:
    """Not if it has a checkpoint of ours. That may be damaged or superseded, which recovery deals with later."""
    return any(map(has_rank_files, folder.glob("*/"))) and not any(folder.glob(f"*/{RUN_CONFIG}"))


def _mindspeed_adapter(arguments: Arguments) -> RankAdapter | None:
    args = arguments.args
    name = "lora_load" if args.lora_load else "load"
    step = None if args.lora_load else args.ckpt_step
    if not (getattr(args, name) and _may_be_mindspeeds(Path(getattr(args, name)))):
        return None
    found = Checkpoint.find(arguments.flag(name), getattr(args, name), step)
    if not found or found.record or not has_rank_files(found.path):
        return None
    if not (folder := RankFolder(found.path)).has_adapters:
        return None
    if not folder.has_base:
        args.load = args.load if args.lora_load else None
        if not (args.load or args.hf_model):
            raise UserError(f"{found.folder} holds adapters alone. Give it to --lora-load, and their base to --load.")
    elif not (args.load or args.hf_model):
        args.load = args.lora_load
    return RankAdapter(folder, args.lora_r, args.lora_alpha, extends_experts=args.moe_tp_extend_ep)


def check(arguments: Arguments, start: Start, adapter: AdapterSettings | None, *, has_unseen_weights: bool) -> None:
    """What can be told without opening the weights."""
    has_reference = objectives.of(arguments.args).has_reference
    if arguments.given("base") and not (has_unseen_weights or (start.record and start.record.base)):
        raise UserError("--base would be ignored: no checkpoint here refers to a base. Name the model with --hf-model.")
    if (adapter or has_reference) and not (has_unseen_weights or arguments.args.hf_model or start.checkpoint):
        raise UserError(_NO_BASE)
    if has_reference and adapter is None and start.rank_files and start.continues:
        raise UserError(f"{arguments.spelt('stage')} finds no reference in {start.rank_files.path}. Add --finetune.")


def plan_weights(
    arguments: Arguments,
    start: Start,
    hf_model: HfModel | None,
    adapter: AdapterSettings | None,
    loaded: LoadedAdapter | None,
    *,
    trains: bool,
    rows: NewRows | None = None,
) -> Weights:
    """`rows` are those of the tokens that this job adds."""
    args, rows = arguments.args, rows or {}
    if start.rank_files or (rows and start.checkpoint and not (start.continues or adapter)):
        args.load, args.ckpt_step, args.finetune, args.exit_on_missing_checkpoint = None, None, False, False
    is_megatrons = start.checkpoint and args.load is not None
    if adapter is None and not objectives.of(args).has_reference:
        has_source = (hf_model or start.checkpoint) and not is_megatrons
        return Weights(initial=_base(arguments, start, hf_model, trains=trains) if has_source else None, new_rows=rows)
    base = _base(arguments, start, hf_model, trains=trains)
    if reference := _recorded_base(arguments, start, trains=trains):
        rows = new_rows.in_reference(reference)
    if adapter is None:
        return Weights(initial=None if is_megatrons else base, reference=base, new_rows=rows)
    factors: FactorReader = functools.partial(fresh_factor, args.seed)
    if not (start.record and start.record.adapter):
        args.load = None  # Megatron would look for adapters in it.
        if loaded is not None:
            weights = weights_of(arguments, hf_model, None if isinstance(loaded, RankAdapter) else start.record)
            factors = functools.partial(_or_fresh, loaded.reader(weights), factors)
        if isinstance(loaded, PeftAdapter):
            _check_frozen_copies(args.lora_load, loaded.frozen_copies(weights), base, adapter)
    return Weights(initial=base, adapter=adapter, factors=factors, new_rows=rows)


def _or_fresh(
    read: Callable[[str], Tensor | None], fresh: FactorReader, name: str, shape: tuple[int, ...]
) -> Tensor | None:
    return fresh(name, shape) if (factor := read(name)) is None else factor


def _check_frozen_copies(flag_value: str, copies: Mapping[str, Tensor], base: Source, adapter: AdapterSettings) -> None:
    """PEFT would load them over the base's tables. We keep the base's, so they must be the same."""

    def differs(name: str) -> bool:
        copy, position = copies[name], 0
        is_frozen = torch.ones(len(copy), dtype=torch.bool)
        trained = adapter.rows_of(LM_HEAD if name == HEAD else EMBED_TOKENS)
        is_frozen[[row for row in trained if row < len(copy)]] = False
        for piece in base.pieces(name, Region([range(len(copy))])):
            own = slice(position, position := position + len(piece))
            # Either may have been through 16 bits.
            if not torch.isclose(piece.float(), copy[own].float(), rtol=2**-7, atol=1e-7)[is_frozen[own]].all():
                return True
        return False

    if len(copies) > 0 and sharing.once("the adapter's frozen tables", lambda: any(map(differs, copies))):
        raise UserError(
            f"--lora-load {flag_value}: it holds an embedding or a head that is neither trained by it nor that of "
            f"{base.label}. Merge it with PEFT."
        )


def _recorded_base(arguments: Arguments, start: Start, *, trains: bool) -> dict[str, str] | None:
    """Unless the checkpoint's own weights are the base."""
    args, record = arguments.args, start.record
    adds_adapters = args.lora_r or args.qlora or args.lora_load
    scores_pairs = not trains and objectives.of(args).has_reference and not adds_adapters
    return record.base if record and (record.adapter or start.continues or scores_pairs) else None


def _base(arguments: Arguments, start: Start, hf_model: HfModel | None, *, trains: bool) -> Source:
    """What adapters are added to, and what the reference is."""
    args = arguments.args
    if reference := _recorded_base(arguments, start, trains=trains):
        named = args.hf_model if reference["kind"] == HfWeights.kind else None
        return open_base(reference, args.base or named, vars(args))
    if start.rank_files is not None:
        return RankWeights(start.rank_files, vars(args))
    if start.checkpoint is not None:
        return open_stored(start.checkpoint.path, vars(args))
    if hf_model is None:
        raise UserError(_NO_BASE)
    return HfWeights(hf_model)
