"""The base's own tokenizer files: kept in each checkpoint, and chosen for an export.

Megatron saves the tokenizer through transformers 5, which drops `tokenizer.model` and writes what version 4 cannot
load. That copy is what runs resume from, so it is the standard that the base's files are held to.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from mindspeed_llm.checkpoint.record import RunRecord, iteration_of, read_record
from mindspeed_llm.hf import tokenizer_checks
from mindspeed_llm.hub import tokenizer_files
from mindspeed_llm.hub.models import tokenizer_folder
from mindspeed_llm.hub.tokenizer_files import CONFIG, Files

SAVED, KEPT = "tokenizer", "base_tokenizer"
_NOT_FOUND = (
    "note: no files of the base's tokenizer were found that give the ids of training, so the export has the "
    "checkpoint's copy, without a tokenizer.model. Name the base with --base to have its own."
)
_NEW_CLASS = "note: the tokenizer's class was changed, since beside this config.json its own would give other ids."
_OTHER_IDS = (
    "warning: beside this config.json, transformers' AutoTokenizer gives other ids than training saw. Load the "
    "tokenizer with PreTrainedTokenizerFast."
)
_NOT_ITS_FILE = (
    "note: transformers 5, and so training, splits some text otherwise than the base's tokenizer.json says. "
    "Tools that follow that file, such as transformers 4, give other ids there, as they do for the base."
)


class Choice(NamedTuple):
    files: Files
    note: str | None = None


def to_keep(folder: Path, tokenizer: PreTrainedTokenizerBase, template: str | None, added: Sequence[str]) -> Files:
    """By their paths in a checkpoint. They are read as the run starts, since their folder may not outlast it."""
    places = [folder]
    if _is_saved(folder):
        places = [folder.with_name(KEPT), *_recorded(read_record("--load", folder.parent) or RunRecord())]
    files = next(_edited(places, tokenizer, template, added), {})
    return {f"{KEPT}/{path}": content for path, content in files.items()}


def for_export(path: Path, record: RunRecord, named: Sequence[str], beside: Files) -> Choice:
    """
    Args:
        named: Where the user says that the base is.
        beside: The export's other files that a reader of the tokenizer looks at.
    """
    saved, kept = (tokenizer_files.read(path / name, ("**/*",)) for name in (SAVED, KEPT))
    if CONFIG not in saved:  # Megatron saves none in some formats, and only a vocabulary for its own kinds.
        return Choice(kept) if kept else _unchecked(record, named, saved)
    if (trained := tokenizer_checks.load(saved)) is None:
        return Choice(saved)

    def candidates() -> Iterator[Files]:
        yield from filter(None, [kept])
        yield from _edited(_places(record, named), trained, None, record.defaults.get("special_tokens") or ())

    def fits(files: Files) -> bool:
        return tokenizer_checks.is_same(tokenizer_checks.load(files | beside), trained)

    for files in candidates():
        if fits(files):
            return Choice(files, None if tokenizer_checks.follows_its_file(trained, files) else _NOT_ITS_FILE)
        if fits(plain := tokenizer_files.with_plain_class(files)):
            return Choice(plain, _NEW_CLASS)
    plain = tokenizer_files.with_plain_class(saved)
    return Choice(plain, _NOT_FOUND) if fits(plain) else Choice(kept or plain, _OTHER_IDS)


def _unchecked(record: RunRecord, named: Sequence[str], saved: Files) -> Choice:
    files = next(filter(None, map(tokenizer_files.read, _places(record, named))), saved)
    if record.terminators and files:
        return Choice(files, "note: the checkpoint holds no chat template. If the run had its own, add it yourself.")
    if not files and record.defaults.get("tokenizer_type") == "HuggingFaceTokenizer":
        return Choice(files, "warning: the export has no tokenizer, since the run's has gone. Name it with --base.")
    return Choice(files)


def _edited(
    places: Iterable[Path], tokenizer: PreTrainedTokenizerBase, template: str | None, added: Sequence[str]
) -> Iterator[Files]:
    """Each place's files, with what training changed."""
    tokens = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content in added}
    for place in places:
        with contextlib.suppress(OSError, ValueError, KeyError):  # It is unreadable, or holds something else by now.
            if files := tokenizer_files.read(place):
                files = tokenizer_files.with_tokens(files, tokens)
                yield tokenizer_files.with_template(files, template or tokenizer.chat_template)


def _places(record: RunRecord, named: Sequence[str]) -> Iterator[Path]:
    for name in named:
        yield tokenizer_folder("--base", name, with_code=False) or Path(name).expanduser()
    yield from _recorded(record)


def _recorded(record: RunRecord) -> list[Path]:
    """For a checkpoint that kept none. No hub is asked: an export should not wait for one unbidden."""
    names = record.defaults.get("tokenizer_model"), (record.base or {}).get("location")
    return [Path(name).expanduser() for name in names if name and not _is_saved(Path(name))]


def _is_saved(folder: Path) -> bool:
    return folder.name == SAVED and iteration_of(folder.parent) is not None
