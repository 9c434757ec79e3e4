"""`--add-tokens`: growing the model's vocabulary, and choosing the rows that adapters train."""

from collections.abc import Sequence
from dataclasses import replace

from mindspeed_llm import sharing
from mindspeed_llm.checkpoint.base_tokenizer import SAVED
from mindspeed_llm.checkpoint.new_rows import NewRows
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.new_tokens import Additions, pieces_in, refuse_other_tokenizers
from mindspeed_llm.errors import UserError
from mindspeed_llm.hf import tokenizer_checks
from mindspeed_llm.hf.adapter_reading import PeftAdapter
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.hub import tokenizer_files
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.model_flags import weights_of
from mindspeed_llm.job.resume import Start
from mindspeed_llm.job.weight_sources import LoadedAdapter
from mindspeed_llm.peft.settings import EMBED_TOKENS, TABLES, AdapterSettings

_TYPICAL_ROWS = 64


def settle(
    arguments: Arguments,
    start: Start,
    hf_model: HfModel | None,
    encoder: Encoder | None,
    adapter: AdapterSettings | None,
    loaded: LoadedAdapter | None,
) -> tuple[AdapterSettings | None, NewRows]:
    """Between reading the tokenizer and padding the vocabulary."""
    args = arguments.args
    has_own_tokens = bool(start.record and (start.continues or start.record.adapter))
    of_the_adapter: NewRows = {}
    if isinstance(loaded, PeftAdapter) and adapter and args.vocab_size and not has_own_tokens:
        of_the_adapter = _resize_for(arguments, loaded, start, hf_model, encoder)
    if not args.add_tokens or (encoder is None and has_own_tokens):
        return adapter, of_the_adapter
    ids, _, pieces = encoder.additions if encoder else _assumed(arguments, hf_model)
    with_rows = adapter and _with_rows(arguments, adapter, ids)
    if has_own_tokens:
        is_its_tokenizer = not arguments.given("tokenizer_model")
        if with_rows != adapter or max(ids) >= args.vocab_size or (pieces and is_its_tokenizer):
            raise UserError(
                f"--add-tokens names tokens that the checkpoint in {args.load} was trained without. Leave them out, "
                "or export it and start a new run from that model."
            )
        return adapter, {}
    if isinstance(loaded, PeftAdapter) and with_rows:
        own = loaded.settings(weights_of(arguments, hf_model, start.record))
        changed = [table for table in TABLES if own.changes(table)]
        if changed and encoder is None:  # They may be the adapter's own.
            return adapter, {}
        if changed and (pieces or any(with_rows.rows_of(table) != own.rows_of(table) for table in changed)):
            raise UserError(
                f"--add-tokens: --lora-load {args.lora_load} has trained its own {changed[0]}. Leave out the new "
                "tokens, or merge the adapter first."
            )
    _grow(arguments, "--add-tokens", max(ids) + 1, start, hf_model)
    return with_rows, {**of_the_adapter, **pieces}


def _resize_for(
    arguments: Arguments, loaded: PeftAdapter, start: Start, hf_model: HfModel | None, encoder: Encoder | None
) -> NewRows:
    """As its trainer did. Resizing to the tokenizer's length shrinks a model that has spare rows."""
    args, weights = arguments.args, weights_of(arguments, hf_model, start.record)
    source, own = f"--lora-load {args.lora_load}", loaded.settings(weights)
    size = loaded.vocabulary_size(weights, before := args.vocab_size)
    may_shrink = own.has_own_rows and not (start.rank_files or _obstacle(arguments, hf_model))
    if size < before and not (may_shrink and (encoder is None or encoder.vocab_size <= size)):
        raise UserError(
            f"{source}: it was trained on {size} tokens, and this model has {before}. "
            "Use the model it was made for, or merge it with PEFT."
        )
    _check_are_trained(source, own, range(before, size))
    _grow(arguments, "--lora-load", size, start, hf_model)
    args.vocab_size = size
    if encoder is None or start.rank_files:
        return {}
    if size != before and not (loaded.tokenizer or arguments.given("tokenizer_model")):
        arguments.tell(
            f"warning: {source} has another vocabulary than its base, and no tokenizer. If it was trained with new "
            "tokens, give that tokenizer to --tokenizer-model."
        )
    return _lacking_in_the_base(own, encoder, start, hf_model, range(before, size))


def _lacking_in_the_base(
    adapter: AdapterSettings, encoder: Encoder, start: Start, hf_model: HfModel | None, grown: range
) -> NewRows:
    """DPO's reference and `compare` switch the adapter off. A row of zeros there could outscore every real token."""
    if not adapter.has_own_rows:
        return {}
    folder = start.checkpoint.path / SAVED if start.checkpoint else hf_model.folder if hf_model else None

    def find() -> list[tuple[int, list[int]]]:
        base = tokenizer_checks.load(tokenizer_files.read(folder)) if folder and encoder.hugging_face else None
        return list(pieces_in(base, encoder.hugging_face).items()) if base else []

    typical = list(range(0, grown.start, max(1, grown.start // _TYPICAL_ROWS)))
    rows = dict.fromkeys(grown, typical) | dict(sharing.once("the adapter's new tokens", find))
    partly = [set(adapter.rows_of(table)) for table in TABLES if not adapter.is_whole(table)]
    return {id: pieces for id, pieces in rows.items() if id < grown.stop and all(id in each for each in partly)}


def _assumed(arguments: Arguments, hf_model: HfModel | None) -> Additions:
    """`plan` reads no tokenizer, and takes each token to be new, unless the vocabulary cannot grow."""
    # Of a model on a hub, a plan fetches only the config.
    is_unseen = hf_model is not None and not arguments.given("tokenizer_type")
    refuse_other_tokenizers(arguments.args, has_type=not is_unseen)
    first = 0 if _obstacle(arguments, hf_model) else arguments.args.vocab_size or 0
    return Additions(list(range(first, first + len({*arguments.args.add_tokens}))), {}, {})


def _with_rows(arguments: Arguments, adapter: AdapterSettings, ids: Sequence[int]) -> AdapterSettings:
    if table := next((table for table in TABLES if table in adapter.targets), None):
        raise UserError(
            f"--add-tokens trains rows of {table}, which cannot have LoRA too. Leave it out of --lora-target-modules, "
            "or give it to --lora-modules-to-save."
        )
    ties = not arguments.args.untie_embeddings_and_output_weights and not adapter.parts_tables
    tables = [table for table in ([EMBED_TOKENS] if ties else TABLES) if not adapter.is_whole(table)]
    rows = {table: sorted({*ids, *adapter.rows.get(table, ())}) for table in tables}
    return replace(adapter, rows=rows, ties_head=ties)


def _check_are_trained(source: str, adapter: AdapterSettings, ids: range) -> None:
    for table in TABLES:
        if not (adapter.is_whole(table) or {*adapter.rows_of(table)}.issuperset(ids)):
            raise UserError(
                f"{source}: it has {len(ids)} more tokens than the model, and does not train their rows of {table}. "
                "Use the model it was made for, or merge it with PEFT."
            )


def _grow(arguments: Arguments, flag: str, size: int, start: Start, hf_model: HfModel | None) -> None:
    """Many models have spare rows, and need not."""
    args = arguments.args
    if start.rank_files:
        if flag == "--add-tokens" or size > (args.vocab_size or size):
            raise UserError(f"{flag} cannot add tokens to {start.rank_files.label}. Export it, and start from that.")
        return
    if size <= (args.vocab_size or size):
        return
    if obstacle := _obstacle(arguments, hf_model):
        raise UserError(f"{flag}: this model's {obstacle}. Reuse its unused tokens instead.")
    args.vocab_size = size


def _obstacle(arguments: Arguments, hf_model: HfModel | None) -> str | None:
    """Why the vocabulary cannot grow."""
    if arguments.args.per_layer_input_size:
        return "per-layer embeddings cannot grow"
    carries_mtp = hf_model and hf_model.stated_mtp_layers and not arguments.args.mtp_num_layers
    if hf_model and carries_mtp and hf_model.family.mtp_copies(hf_model.architecture | {"mtp_num_layers": 1}):
        return "MTP layers hold a copy of the embedding"
    return None
