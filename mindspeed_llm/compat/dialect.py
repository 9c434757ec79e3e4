"""Where MindSpeed-LLM's flags join a job: when it is parsed, and at the resolver's hooks."""

import contextlib
import functools
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from megatron.training.callbacks import Callback

from mindspeed_llm.checkpoint.legacy.folder import RankFolder
from mindspeed_llm.compat import flags, generation, model, parsing
from mindspeed_llm.compat.arguments import MindSpeedArguments
from mindspeed_llm.compat.benchmarks import LocalBenchmarks
from mindspeed_llm.compat.exports import ExportAtSave
from mindspeed_llm.compat.log_lines import mindspeed_log_lines
from mindspeed_llm.compat.table import SCHEDULE
from mindspeed_llm.hf.model import HfModel
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.job import hints
from mindspeed_llm.job.arguments import IsAbsent
from mindspeed_llm.job.config import JobConfig
from mindspeed_llm.job.entries import Entry
from mindspeed_llm.job.parser import model_parser
from mindspeed_llm.job.parsing import parse


@functools.cache
def parser_of(command: str) -> ArgumentParser:
    parser = model_parser(command)
    parsing.add_mindspeed_flags(parser)
    parsing.add_older_names(parser)
    parser.set_defaults(export_to=None, export_config=None, exports_last_only=None)
    return parser


def config_of(command: str, entries: Sequence[Entry]) -> JobConfig:
    """For a command that builds a model."""

    def refusal(flag: str, words: Sequence[str]) -> str | None:
        if flag == "--max-length" and command not in ("generate", "chat"):  # Then it is TRL's.
            return f"{flag} is not a flag of this command. {hints.cure_for(flag, ['--seq-length'])}"
        if flag == SCHEDULE:  # Its cure depends on the other flags.
            return None
        return parsing.refusal(flag, words, is_mindspeed=False)

    return replace(parse(command, entries, parser_of(command), refusal), dialect=_Dialect)


class _Dialect(MindSpeedArguments):
    _exports: Sequence[ExportAtSave] = ()

    @property
    def is_foreign(self) -> bool:
        return self.is_plainly_mindspeed

    def translate(self, command: str, is_absent: IsAbsent) -> str:
        if (path := self.pending.get("--prompt-type-path")) and is_absent("--prompt-type-path", path):
            self.pending["--prompt-type"] = "default"
            self.take("--prompt-type-path")
        return flags.translate(self, command)

    def translate_model(self, hf_model: HfModel | None, stored: Mapping[str, object]) -> None:
        flags.check_exports(self)
        model.translate_model(self, hf_model, stored)

    def vocabulary_size(self, rank_files: RankFolder | None) -> int | None:
        args = self.args
        if self.has_mindspeed_defaults or (self.is_plainly_mindspeed and rank_files):
            # Its softmax runs over every row, and so does that of the models that its scripts retype.
            return args.vocab_size or (rank_files and rank_files.vocabulary_rows()) or args.padded_vocab_size
        return args.vocab_size

    def decodings(self, usual: Callable[[Namespace], Decoding]) -> dict[str, Decoding]:
        return generation.decodings(self, usual)

    def local_tasks(self) -> LocalBenchmarks | None:
        return LocalBenchmarks.of(self)

    def callbacks(self, first_iteration: int) -> list[Callback]:
        self._exports = [ExportAtSave(self.args, first_iteration)] if self.args.export_to else []
        return list(self._exports)

    @contextlib.contextmanager
    def around_run(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in self._exports:
                stack.enter_context(each.running())
            stack.enter_context(mindspeed_log_lines(self.args))
            yield
