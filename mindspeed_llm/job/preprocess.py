"""`preprocess`: tokenising ahead of time, and showing what would be trained."""

import os
import shutil
from argparse import Namespace
from pathlib import Path

from mindspeed_llm import console, objectives, staging
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.manifest import SUFFIXES
from mindspeed_llm.errors import UserError
from mindspeed_llm.job import data_flags, sample_flags
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.data_summary import describe_data


def adopt(arguments: Arguments, options: Namespace, *, has_tokenizer: bool) -> None:
    args = arguments.args
    vars(args).update({name: value for name, value in vars(options).items() if value is not None})
    args.tokenizer_type = options.tokenizer_type or "HuggingFaceTokenizer"
    args.tokenizer_model = options.tokenizer_model or options.hf_model
    if not (args.tokenizer_model or args.vocab_file or has_tokenizer):
        raise UserError("there is no tokenizer. Give --hf-model or --tokenizer-model.")


def run(arguments: Arguments, options: Namespace) -> None:
    args = arguments.args
    sample_flags.read_chat_template(args)
    encoder = Encoder(args)
    args.vocab_size = encoder.vocab_size
    sources = data_flags.find_sources(arguments, trains=True)
    if args.stage is None:
        kind = data_flags.kind_of_data(args, sources, has_json_keys=options.json_keys is not None)
        args.stage = objectives.for_data(kind).name
    if objectives.of(args).reads_text:
        for name in filter(vars(args).get, ("map_keys", "chat_template_kwargs")):
            raise UserError(f"--{name.replace('_', '-')} does not apply to text. Add --stage sft, or leave it out.")
    if objectives.of(args).reads_prompts and options.output_prefix:
        raise UserError("--output-prefix cannot hold the columns that go with prompts. Leave it out to fill the cache.")
    (corpus,) = data_flags.load_corpora(arguments, sources, encoder, trains=True).values()
    if len(corpus.files) > 1 and options.output_prefix:
        raise UserError("--output-prefix holds one corpus. Give raw files alone, without weights.")
    samples = None
    if not objectives.of(args).reads_text:
        samples = sample_flags.samples_of("--data-path", corpus, args.seq_length or 2**31 - 1, objectives.of(args))
    console.say(describe_data(corpus, samples, in_full=args.verbose))
    sample_flags.show(args.show or 0, corpus, samples, encoder)
    if options.output_prefix:
        _copy(corpus.files[0].prefix, os.path.expanduser(options.output_prefix))
        console.say(f"train on it with --data-path {options.output_prefix}")
    else:
        console.say(f"cached in {args.data_cache_path}, where training on the same files will find it")


def _copy(cached: str, prefix: str) -> None:
    with staging.files_for("--output-prefix", Path(prefix + ".bin").parent) as folder:
        for suffix in SUFFIXES:
            shutil.copyfile(cached + suffix, folder / Path(prefix + suffix).name)
