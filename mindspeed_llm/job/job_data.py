"""A job's data, tokenised and divided."""

from dataclasses import dataclass, field

from megatron.core.datasets.utils import Split

from mindspeed_llm import objectives
from mindspeed_llm.checkpoint.record import RunRecord
from mindspeed_llm.data.corpus import Corpus
from mindspeed_llm.data.datasets import RecordWindows
from mindspeed_llm.data.encoder import Encoder
from mindspeed_llm.data.parts import Parts
from mindspeed_llm.data.samples import Rows, Samples
from mindspeed_llm.errors import UserError
from mindspeed_llm.job import data_flags, sample_flags, sample_rows
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.training.run import Job


@dataclass
class Data:
    """Samples have `rows`. Text has `windows` to evaluate, or else Megatron builds its datasets."""

    corpora: dict[str, Corpus]
    samples: dict[str, Samples] = field(default_factory=dict)
    rows: dict[Split, Rows] = field(default_factory=dict)
    windows: RecordWindows | None = None
    held_out_samples: float | None = None
    text_sets: dict[Split, Parts] = field(default_factory=dict)  # To report by name, with their tokens.
    per_epoch: int | None = None  # Sequences or rows. None if it has no epochs, or has not been read.

    def run(self, job: Job) -> None:
        if Split.train in self.rows:
            job.train_on_samples(self.rows)
        elif self.rows:
            job.evaluate_samples(self.rows)
        elif self.windows is not None:
            job.evaluate_text(self.windows)
        else:
            job.train_on_text(self.held_out_samples, self.text_sets)


def check(arguments: Arguments, sources: data_flags.SourcesByFlag | None, *, trains: bool) -> None:
    """What can be told without reading the data."""
    args, reads_text = arguments.args, objectives.of(arguments.args).reads_text
    weighted = [name for name, (_, weights) in data_flags.named_paths(arguments).items() if weights]
    if weighted and not trains:
        raise UserError("--data-path: evaluate scores every record once, so it takes no weights. Give the paths alone.")
    if not reads_text:
        data_flags.check_append_eod(args)
        if name := next((name for name in weighted if name in ("valid_data_path", "test_data_path")), None):
            raise UserError(
                f"{arguments.flag(name)}: each held-out sample is scored once, so there are no weights. "
                "Give the paths alone, and each is reported by name."
            )
    elif trains:
        for_training = [each for flag, each in (sources or {}).items() if flag in ("--data-path", "--train-data-path")]
        is_blend = {"data_path", "train_data_path"} & set(weighted) or any(each.places[1:] for each in for_training)
        if args.epochs and (is_blend or args.mock_data or args.step_batch_size_schedule):
            raise UserError("--epochs has no meaning for a blend, mock data or a growing batch. Use --train-iters.")
        if args.full_validation and (set(weighted) - {"train_data_path"} or args.mock_data):
            raise UserError("--full-validation has no end with --mock-data or a weighted blend. Use --eval-samples N.")


def prepare(
    arguments: Arguments,
    sources: data_flags.SourcesByFlag,
    encoder: Encoder,
    *,
    trains: bool,
    continued: RunRecord | None = None,
) -> Data:
    args, objective = arguments.args, objectives.of(arguments.args)
    data = Data(data_flags.load_corpora(arguments, sources, encoder, trains=trains, continued=continued))
    if not objective.reads_text:
        for flag, corpus in data.corpora.items():
            data.samples[flag] = sample_flags.samples_of(sources[flag].flag, corpus, args.seq_length, objective)
        data.rows = sample_rows.rows_of(arguments, data.corpora, data.samples, trains=trains)
        data.per_epoch = objective.samples_per_epoch(args, len(data.rows.get(Split.train, ())))
    elif trains:
        data.per_epoch = data_flags.split_text(arguments, data.corpora)
        data.held_out_samples = data_flags.held_out_samples(arguments)
        data.text_sets = _text_sets(arguments, data)
    else:
        data.windows = _record_windows(data.corpora["--data-path"], args.seq_length)
    return data


def assumed(arguments: Arguments, *, trains: bool) -> Data:
    """In place of data that is not read, and is taken to be enough."""
    if trains:
        data_flags.settle_split(arguments, lambda split, share: True)
        data_flags.held_out_samples(arguments)
    return Data({})


def _text_sets(arguments: Arguments, data: Data) -> dict[Split, Parts]:
    flags = (flag for flag in ("--valid-data-path", "--test-data-path") if flag in data.corpora)
    found = {sample_rows.SPLIT_OF[flag]: sets for flag in flags if (sets := data.corpora[flag].sets())}
    if found and data.held_out_samples is None:
        arguments.tell("note: with --eval-iters, the held-out sets get one loss. With --eval-samples each has its own.")
        return {}
    return found


def _record_windows(corpus: Corpus, length: int) -> RecordWindows:
    windows = RecordWindows(corpus.files, length, corpus.sets())
    if not windows.predicted_tokens:
        raise UserError("--data-path: no record has a second token to predict. Give longer texts.")
    return windows
