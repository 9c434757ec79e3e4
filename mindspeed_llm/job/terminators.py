"""Finding that a base never learnt the token that ends an answer. Adapters on the layers alone cannot teach it."""

import shlex
from collections.abc import Collection

import torch
from torch import Tensor

from mindspeed_llm import sharing
from mindspeed_llm.checkpoint.new_rows import read_rows
from mindspeed_llm.checkpoint.sources import Source
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.models.parameters import EMBEDDING, HEAD
from mindspeed_llm.peft.settings import LM_HEAD, AdapterSettings

_ORDINARY_ROWS, _SPECIAL_ROWS, _LAST_ROWS = 128, 64, 4
# Distances, as shares of an ordinary row's from the mean. SmolLM2's <|im_end|> lies 0.02 from an unused token in the
# base model, and 0.2 in the instruct model.
_TWIN = 0.04
_MEAN = 0.15  # The mean of 128 rows is itself off by 0.09.


def warn_if_untrained(
    arguments: Arguments,
    base: Source,
    encoder: Encoder,
    terminators: Collection[int],
    adapter: AdapterSettings,
) -> None:
    args, tokenizer = arguments.args, encoder.hugging_face
    terminators = set(terminators).difference(adapter.rows_of(LM_HEAD))
    if not terminators or tokenizer is None or LM_HEAD in adapter.targets or adapter.is_whole(LM_HEAD):
        return

    def examine() -> list[tuple[int, str]]:
        size = args.vocab_size
        special = {*tokenizer.added_tokens_decoder, *range(max(len(tokenizer), size - _LAST_ROWS), size)}
        ordinary = sorted(
            {row * min(size, len(tokenizer)) // _ORDINARY_ROWS for row in range(_ORDINARY_ROWS)} - special
        )
        own = sorted(token for token in terminators if token < size)
        # A copy of another stop token's row does no harm: either ends the answer.
        rivals = [row for row in special - {*own, tokenizer.eos_token_id} if row < size]
        rivals = sorted(rivals, key=lambda row: min((abs(row - token) for token in own), default=0))[:_SPECIAL_ROWS]
        if not (own and ordinary):
            return []
        rows = read_rows(
            base, HEAD if args.untie_embeddings_and_output_weights else EMBEDDING, [*own, *rivals, *ordinary]
        )
        parts = rows.split([len(own), len(rivals), len(ordinary)])
        signs = (sign_of_no_training(row, parts[1], parts[2], args.init_method_std) for row in parts[0])
        return [(token, sign) for token, sign in zip(own, signs, strict=True) if sign]

    for token, sign in sharing.once("the terminators' rows", examine):
        text = shlex.quote(str(tokenizer.convert_ids_to_tokens(token)))
        cures = f"Train that row with --add-tokens {text}, or start from the model's instruct release"
        if token != tokenizer.eos_token_id:
            cures += f", or give a --chat-template that ends answers with {tokenizer.eos_token!r}"
        arguments.tell(
            f"warning: answers end with {tokenizer.convert_ids_to_tokens(token)!r}, which the base model seems never "
            f"to have learnt: its row of the LM head {sign}. Adapters leave the head frozen, so the model may not "
            f"learn to stop. {cures}."
        )


def sign_of_no_training(row: Tensor, special: Tensor, ordinary: Tensor, initial_std: float) -> str | None:
    mean, width = ordinary.mean(0), len(row)
    spread = (ordinary - mean).norm(dim=1).median()
    if row.norm() <= _TWIN * spread:
        return "is zero, or nearly"
    if twins := int(((special - row).norm(dim=1) <= _TWIN * spread).sum()):
        return f"is all but equal to those of at least {twins} other unused or special token(s)"
    if (row - mean).norm() <= _MEAN * spread:
        return "is the mean of the others, as a newly added token's is"
    # A fresh draw has a known length and no direction, to within four standard errors. Trained rows can be that long
    # by chance, so this counts only where they are far longer.
    fresh, error = initial_std * width**0.5, 4 / width**0.5
    has_no_direction = torch.cosine_similarity(row, mean, dim=0).abs() < error
    if spread > 2 * fresh and abs(row.norm() - fresh) < fresh * error / 2**0.5 and has_no_direction:
        return "is still a random initial value"
    return None
