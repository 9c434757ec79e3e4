"""A tokenizer's files as bytes, and the few edits that training calls for. A file that needs none keeps its bytes."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import transformers

from mindspeed_llm.errors import UserError

CONFIG = "tokenizer_config.json"
BACKEND = "tokenizer.json"
_TEMPLATE, _NAMED_TEMPLATES, _PROCESSORS = "chat_template.jinja", "additional_chat_templates", "chat_template.json"
_ADDED, _SPECIAL = "added_tokens.json", "special_tokens_map.json"
PATTERNS = (
    *(CONFIG, BACKEND, _ADDED, _SPECIAL, _PROCESSORS, "*.jinja", f"{_NAMED_TEMPLATES}/*.jinja"),
    *("tokenizer.*.json", "*.model", "tokenizer.model.*", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt"),
    "tokenization_*.py",
)
_ADDED_FLAGS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")

type Files = dict[str, bytes]  # By their paths in the folder.
type Templates = str | Mapping[str, str] | list[dict[str, str]] | None


def read(folder: Path, patterns: tuple[str, ...] = PATTERNS) -> Files:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths)}


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def with_template(files: Files, template: Templates) -> Files:
    """Transformers prefers the Jinja files and llama.cpp prefers the config's entry, so each place has to agree."""
    config = json.loads(files.get(CONFIG, b"{}"))
    in_config = _by_name(config.get("chat_template"))
    in_files = _by_name({name: files[path].decode() for path in files if (name := _template_in(path))})
    if not (wanted := _by_name(template)):
        return files
    # Transformers picks "tool_use" by itself when there are tools. Other names are used only on request.
    wanted = {name: text for name, text in (in_files or in_config).items() if name != "tool_use"} | wanted
    is_single = wanted.keys() == {"default"}
    entry = wanted["default"] if is_single else [{"name": name, "template": text} for name, text in wanted.items()]
    result = dict(files)
    for name in (CONFIG, _PROCESSORS):
        content = json.loads(files.get(name, b"{}"))
        if "chat_template" in content and _by_name(content["chat_template"]) != wanted:
            result[name] = _encoded(content | {"chat_template": entry})
    if is_single or in_files or not in_config:
        for name in in_files.keys() - wanted.keys():
            del result[_path_of(name)]
        result |= {_path_of(name): text.encode() for name, text in wanted.items() if in_files.get(name) != text}
    return result


def with_tokens(files: Files, tokens: Mapping[int, transformers.AddedToken]) -> Files:
    """With the tokens that a run added, or made ordinary, by their ids."""
    if not tokens:
        return files
    entries = {index: {flag: getattr(token, flag) for flag in _ADDED_FLAGS} for index, token in tokens.items()}
    parsed = {name: json.loads(files[name]) for name in (BACKEND, CONFIG, _ADDED, _SPECIAL) if name in files}
    if BACKEND in parsed:
        others = [each for each in parsed[BACKEND]["added_tokens"] if each["id"] not in entries]
        added = others + [{"id": index, **entry} for index, entry in entries.items()]
        parsed[BACKEND]["added_tokens"] = sorted(added, key=lambda each: each["id"])
    if _ADDED in parsed:
        parsed[_ADDED] |= {token.content: index for index, token in tokens.items()}
    if "added_tokens_decoder" in parsed.get(CONFIG, {}) or (CONFIG in parsed and BACKEND not in parsed):
        decoder = parsed[CONFIG].setdefault("added_tokens_decoder", {})
        decoder |= {str(index): entry for index, entry in entries.items()}
    special, ordinary = ([each.content for each in tokens.values() if each.special == kind] for kind in (True, False))
    for content in (parsed[name] for name in (CONFIG, _SPECIAL) if name in parsed):
        is_recent = isinstance(content.get("extra_special_tokens"), list)
        key = "extra_special_tokens" if is_recent else "additional_special_tokens"
        listed = content.get(key) or []
        listed = [each for each in listed if (each["content"] if isinstance(each, dict) else each) not in ordinary]
        if special or content.get(key):
            content[key] = listed + [token for token in special if token not in listed]
    return files | {name: _encoded(content) for name, content in parsed.items()}


def copy_with_tokens(folder: Path, tokens: Mapping[int, transformers.AddedToken], cache: Path) -> Path:
    """In the cache, under a name that stands for its contents. Every rank may be writing it."""
    files = with_tokens(read(folder, (*PATTERNS, "config.json")), tokens)
    copy = cache / f"tokenizer-{hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:32]}"
    if copy.is_dir():
        return copy
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=cache) as scratch:
            write(Path(scratch, "whole"), files)
            Path(scratch, "whole").rename(copy)
    except OSError as error:
        if not copy.is_dir():
            raise UserError(f"{copy} cannot be written ({error}). Give another --data-cache-path.") from error
    return copy


def with_plain_class(files: Files) -> Files:
    """So that transformers 4 and 5 both load it, and take `tokenizer.json` as it is rather than rebuild it."""
    if CONFIG not in files or BACKEND not in files:
        return files
    config = json.loads(files[CONFIG]) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    config.setdefault("model_input_names", ["input_ids", "attention_mask"])  # Version 4 would add token types.
    if isinstance(config.get("extra_special_tokens"), list):  # Version 4 takes only a mapping there.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return files | {CONFIG: _encoded(config)}


def _by_name(templates: Templates) -> dict[str, str]:
    if isinstance(templates, list):
        templates = {each["name"]: each["template"] for each in templates}
    named = {"default": templates} if isinstance(templates, str) else templates or {}
    # Reading a file does this to its line ends, and so does Jinja.
    return {name: text.replace("\r\n", "\n").replace("\r", "\n") for name, text in named.items()}


def _template_in(path: str) -> str | None:
    file = PurePosixPath(path)
    return "default" if path == _TEMPLATE else file.stem if file.parent.name == _NAMED_TEMPLATES else None


def _path_of(name: str) -> str:
    return _TEMPLATE if name == "default" else f"{_NAMED_TEMPLATES}/{PurePosixPath(name).name}.jinja"


def _encoded(content: object) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
