"""The start of a job that samples its own answers."""

import json

import numpy as np

from mindspeed_llm import objectives
from mindspeed_llm.checkpoint.record import RunRecord
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.errors import UserError
from mindspeed_llm.inference import graphs
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.prompts import Prompts, stop_tokens
from mindspeed_llm.job import idle, model_flags, refusals
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.job_data import Data
from mindspeed_llm.layers.routing import reroutes
from mindspeed_llm.objectives import rollouts
from mindspeed_llm.training.sampler import Sampler


def settle(arguments: Arguments) -> None:
    args = arguments.args
    if not (objective := objectives.of(args)).reads_prompts:
        return
    for name in arguments.given_names():
        if name.startswith(("grpo_", "rl_", "langrl_")) and name not in objective.settings:
            raise UserError(f"{arguments.flag(name)} is for Megatron's own RL, which is not what runs. Leave it out.")
    rollouts.check(args)
    refusals.refuse_for_generation(arguments)
    if args.num_experts and reroutes(args.moe_router_load_balancing_type):
        raise UserError(f"{arguments.flag('moe_router_load_balancing_type')} would change what is sampled. Use a loss.")
    if args.seq_length > (most := model_flags.dense_length(args)):
        raise UserError(f"this model generates only up to its index_topk. Use --seq-length {most} or less.")
    reason = {f"with --stage {args.stage}, which needs all weights before it samples": True}
    idle.switch_off(arguments, ("overlap_param_gather", "overlap_param_gather_with_optimizer_step"), reason)


def sampler_of(arguments: Arguments, encoder: Encoder | None, record: RunRecord, data: Data) -> Sampler | None:
    args = arguments.args
    if encoder is None or not objectives.of(args).reads_prompts:
        return None
    cut = sum(np.count_nonzero(each.sizes() + args.max_new_tokens > args.seq_length) for each in data.samples.values())
    if cut:
        arguments.tell(
            f"warning: {cut:,} prompt(s) leave less than --max-new-tokens of --seq-length, so they get less."
        )
    return Sampler(
        Prompts(encoder, args.seq_length, args.vocab_size),
        stop_tokens({name: json.loads(text) for name, text in record.hf_files.items()}, encoder)
        | {*record.terminators},
        Decoding(max_new_tokens=args.max_new_tokens, temperature=args.temperature, seed=args.seed),
        args.rollout_batch_size,
        is_chat=any(each.terminator is not None for corpus in data.corpora.values() for each in corpus.manifests),
        has_graphs=graphs.are_used(arguments.config.namespace().device_graphs, args),
    )
