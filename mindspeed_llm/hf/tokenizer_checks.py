"""Whether a tokenizer's files give the ids that training saw."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import tokenizers
import transformers
from transformers import PreTrainedTokenizerBase

from mindspeed_llm.hub import tokenizer_files
from mindspeed_llm.hub.tokenizer_files import Files

# Where normalisers and pre-tokenizers differ.
_TEXTS = (
    "Hello, world! It's 12345.67 (WE'LL see).",
    " def f(x):\n\tif x:\r\n        return  42\n\n",
    "na\u00efve e\u0301 \ufb01 \u4f60\u597d\uff0c\u4e16\u754c \u041f\u0440\u0438\u0432\u0435\u0442 \U0001f642",
)


def load(files: Mapping[str, bytes]) -> PreTrainedTokenizerBase | None:
    """None if it is damaged, or needs its own code. A `config.json` among the files can change which class reads it."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer_files.write(Path(folder), files)
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception:
            return None
        finally:
            transformers.logging.set_verbosity(level)


def is_same(found: PreTrainedTokenizerBase | None, trained: PreTrainedTokenizerBase) -> bool:
    if found is None or found.get_vocab() != trained.get_vocab() or _merges(found) != _merges(trained):
        return False
    marked = [f"a {token} b{token}\nc" for token in trained.get_added_vocab()]
    first, second = (
        (each.bos_token, each.eos_token, each([*_TEXTS, *marked], verbose=False).input_ids) for each in (found, trained)
    )
    return first == second


def follows_its_file(tokenizer: PreTrainedTokenizerBase, files: Files) -> bool:
    """Transformers 5 rebuilds some tokenizers from their class, where other tools do what `tokenizer.json` says."""
    if tokenizer_files.BACKEND not in files:
        return True
    plain = tokenizers.Tokenizer.from_buffer(files[tokenizer_files.BACKEND])
    plain.no_padding()
    plain.no_truncation()
    expected = [plain.encode(text, add_special_tokens=False).ids for text in _TEXTS]
    return tokenizer(list(_TEXTS), add_special_tokens=False, verbose=False).input_ids == expected


def _merges(tokenizer: PreTrainedTokenizerBase) -> object:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return backend and json.loads(backend.to_str())["model"].get("merges")
