"""Reading a PEFT adapter, for --lora-load."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from mindspeed_llm.errors import UserError
from mindspeed_llm.hf import adapter_extras, adapters
from mindspeed_llm.hf.adapter_extras import PREFIX, table_module
from mindspeed_llm.hf.adapters import CONFIG_FILE, WEIGHTS_FILE, PeftModule, peft_modules, peft_name
from mindspeed_llm.hub import session, tokenizer_files
from mindspeed_llm.hub.models import fetch_tokenizer, open_model
from mindspeed_llm.hub.names import Name
from mindspeed_llm.models.architecture import EMBEDDING, HEAD
from mindspeed_llm.models.mappings import TensorMapping
from mindspeed_llm.peft.settings import EMBED_TOKENS, LM_HEAD, TABLES, AdapterSettings

_TEMPLATE_FILE = "chat_template.jinja"
_TEXT_MODEL = r"(model\.language_model|language_model\.model|model)\.(?=layers\.|embed_tokens\b|norm\b)"
# Fields that may hold anything. Any other that is set changes the maths in a way that we do not implement.
_UNDERSTOOD = (
    "peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode r lora_alpha "
    "lora_dropout use_rslora target_modules exclude_modules layers_pattern layers_to_transform megatron_core "
    "qalora_group_size runtime_config eva_config bias init_lora_weights ensure_weight_tying fan_in_fan_out "
    "target_parameters use_dora rank_pattern alpha_pattern modules_to_save modules_to_tie trainable_token_indices "
    "target_modules_to_tie"
)
# The others change the base weights when they start.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_SAME_EVERYWHERE = "It must adapt the same projections in every layer of this model, and nothing else"
# Where PEFT puts a copy of the embedding or the head, after the module's name. It writes several of a resized one.
_COPIES = (
    *("weight", "base_layer.weight", "token_adapter.base_layer.weight"),
    *("original_module.weight", "modules_to_save.weight"),
)
_TABLE_FACTORS = (".lora_embedding_A", ".lm_head.lora_A.weight")


def _folder_of(name: str) -> Path:
    owner, has_owner, _ = name.partition("/")
    if not has_owner or Path(owner).is_dir() or (snapshot := open_model("--lora-load", name)) is None:
        return Path(name).expanduser()
    if len(snapshot.matching(CONFIG_FILE, WEIGHTS_FILE)) < 2:
        snapshot.insist(WEIGHTS_FILE)
    snapshot.fetch(snapshot.matching(CONFIG_FILE, WEIGHTS_FILE, _TEMPLATE_FILE), is_all=True)
    return snapshot.folder


def _base_of(adapter: str, base: str | None, revision: str | None) -> str | None:
    """From here on, the job reads it at that revision."""
    name = Name.parse("model", base) if isinstance(base, str) and not Path(base).exists() else None
    if name is None:
        return base
    if revision:
        session.current().follow({name.key: str(revision)})
    elif (own := Name.parse("model", adapter)) and "/" in name.repository:  # Those on ModelScope mean its models.
        return str(replace(name, scheme=name.scheme or own.scheme))
    return base


class PeftAdapter:
    def __init__(self, name: str) -> None:
        self._name, folder = name, _folder_of(name)
        try:
            config = json.loads((folder / CONFIG_FILE).read_bytes())
            self._check(config)
            self._parameters, self._saved = (
                list(map(str, config.get(field) or ())) for field in ("target_parameters", "modules_to_save")
            )
            self._ranks, self._alphas = (
                {re.compile(pattern).pattern: kind(value) for pattern, value in (config.get(field) or {}).items()}
                for field, kind in (("rank_pattern", int), ("alpha_pattern", float))
            )
            given = config.get("trainable_token_indices") or {}
            listed = given if isinstance(given, dict) else {"": given}
            self._tokens = {module: list(map(int, tokens)) for module, tokens in listed.items()}
            self._keeps_tie = bool(config.get("ensure_weight_tying"))
            self._tensors = safetensors.torch.load_file(folder / WEIGHTS_FILE)
            self._settings = AdapterSettings(
                rank=int(config["r"]),
                alpha=float(config["lora_alpha"]),
                dropout=float(config.get("lora_dropout") or 0),
                targets=[],
                dora=bool(config.get("use_dora")),
                rslora=bool(config.get("use_rslora")),
            )
        except FileNotFoundError as error:
            raise self._error(f"it needs {CONFIG_FILE} and {WEIGHTS_FILE}, or one of our checkpoints") from error
        except (
            OSError,
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
            re.error,
            safetensors.SafetensorError,
        ) as error:
            raise self._error(f"it is damaged ({error!r}). Fetch it again") from error
        self._own_prefix: str | None = None
        self.chat_template = str(path) if (path := folder / _TEMPLATE_FILE).is_file() else None
        self.tokenizer = self._tokenizer_in(folder)
        self.base = _base_of(name, config.get("base_model_name_or_path"), config.get("revision"))

    def _check(self, config: Mapping[str, Any]) -> None:
        allowed = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}
        for field, value in config.items():
            if value not in allowed.get(field, [value]) or (value and field not in _UNDERSTOOD.split()):
                raise self._error(f"its {field} is {value!r}, which is not supported. Merge it with PEFT")

    def _tokenizer_in(self, folder: Path) -> str | None:
        """Only of an adapter that could have learnt new tokens."""
        tables = (".lm_head.weight", "embed_tokens.weight") if self._saved else ()
        if not (self._tokens or any(name.endswith((*tables, *_TABLE_FACTORS)) for name in self._tensors)):
            return None
        if not Path(self._name).expanduser().is_dir() and (snapshot := open_model("--lora-load", self._name)):
            fetch_tokenizer(snapshot)
        return str(folder) if (folder / tokenizer_files.CONFIG).is_file() else None

    def vocabulary_size(self, weights: Mapping[str, TensorMapping], of_the_base: int) -> int:
        """That of the model that it was trained on."""
        sizes = [len(self._tensors[name]) for _, name in self._tables(weights)] or [of_the_base]
        return max([*sizes, *(max(tokens) + 1 for tokens in self._tokens.values() if tokens)])

    def _tables(self, weights: Mapping[str, TensorMapping]) -> Iterator[tuple[str, str]]:
        """The tensors that hold a whole table, trained or not."""
        names = ((table, f"{PREFIX}{table_module(weights, table)}.{end}") for table in TABLES for end in _COPIES)
        return ((table, name) for table, name in names if name in self._tensors)

    def frozen_copies(self, weights: Mapping[str, TensorMapping]) -> dict[str, Tensor]:
        """By our name, the tables that PEFT would put in the base's place."""
        settings = self.settings(weights)
        tables = ((table, name) for table, name in self._tables(weights) if not settings.is_whole(table))
        return {HEAD if table == LM_HEAD else EMBEDDING: self._tensors[name] for table, name in tables}

    def settings(self, weights: Mapping[str, TensorMapping]) -> AdapterSettings:
        modules = list(peft_modules(weights.values()))
        self._respell(modules[0].name)
        stacked = {each.rpartition(".")[2] for each in self._parameters}
        if not stacked <= {each.name.rpartition(".")[2] for each in modules if each.is_stacked}:
            raise self._error("it adapts fused parameters, as PEFT does with experts. Merge it with PEFT")

        def is_adapted(module: PeftModule) -> bool:
            return (
                module.name.rpartition(".")[2] in stacked
                if module.is_stacked
                else peft_name(module, "A") in self._tensors
            )

        targets = {name for each in modules if is_adapted(each) for name in each.projections}
        for table, end in ((EMBED_TOKENS, "lora_embedding_A"), (LM_HEAD, "lora_A.weight")):
            targets |= {table} if f"{PREFIX}{table_module(weights, table)}.{end}" in self._tensors else set()
        if not targets:
            raise self._error("it adapts none of this model's linears. Use the model it was made for")
        places = {self._as_spelt(name): own for name, own in adapters.places_by_module(weights, targets).items()}
        try:
            ranks = adapters.by_place(places, self._ranks, self._settings.rank)
            alphas = adapters.by_place(places, self._alphas, self._settings.alpha)
        except ValueError as error:
            raise self._error(str(error)) from error
        settings = replace(
            self._settings,
            targets=sorted(targets),
            fused=adapters.fused_linears(weights.values()),
            ranks={place: int(rank) for place, rank in ranks.items()},
            alphas=alphas,
        )
        return self._with_extras(settings, weights)

    def _with_extras(self, settings: AdapterSettings, weights: Mapping[str, TensorMapping]) -> AdapterSettings:
        whole = {
            parameter
            for name, own in adapter_extras.whole_modules(weights).items()
            if any(adapters.matches(re.escape(each), self._as_spelt(name)) for each in self._saved)
            for parameter in own
        }
        rows = {table: sorted(tokens) for table, tokens in self._tokens_by_table(weights).items()}
        is_tied = HEAD not in weights
        if is_tied and self._keeps_tie and not {*TABLES}.isdisjoint(settings.targets):
            raise self._error("its ensure_weight_tying gives the head the embedding's A and B. Merge it with PEFT")
        # PEFT ties trained rows unless they differ, and whole modules only if asked.
        has_tied_rows = EMBED_TOKENS in rows and rows.get(LM_HEAD, rows[EMBED_TOKENS]) == rows[EMBED_TOKENS]
        if ties := is_tied and (has_tied_rows or (self._keeps_tie and bool(whole & {EMBEDDING, HEAD}))):
            rows.pop(LM_HEAD, None)
            whole = whole - {HEAD} | {EMBEDDING} if HEAD in whole else whole
        return replace(settings, rows=rows, whole=sorted(whole), ties_head=ties)

    def _tokens_by_table(self, weights: Mapping[str, TensorMapping]) -> dict[str, list[int]]:
        """In the order of the stored rows."""
        found = {}
        for module, tokens in self._tokens.items():
            names = {table: self._as_spelt(table_module(weights, table)) for table in TABLES}
            table = next((table for table in TABLES if adapters.matches(re.escape(module) or ".*", names[table])), None)
            if table is None or len({*tokens}) < len(tokens) or min(tokens, default=0) < 0:
                raise self._error("its trainable_token_indices are not distinct tokens of the embedding or the head")
            found[table] = tokens
        return found

    def _respell(self, module: str) -> None:
        """A text model's names depend on the class that it was loaded with."""
        if (found := re.match(_TEXT_MODEL, module)) is None or self._own_prefix is not None:
            return
        pattern = re.compile(re.escape(PREFIX) + _TEXT_MODEL)
        self._own_prefix = next((f"{own[1]}." for own in map(pattern.match, self._tensors) if own), found[0])
        self._tensors = {pattern.sub(PREFIX + found[0], name, 1): each for name, each in self._tensors.items()}

    def _as_spelt(self, module: str) -> str:
        """As its config's patterns expect it."""
        return re.sub(f"^{_TEXT_MODEL}", self._own_prefix, module) if self._own_prefix else module

    def reader(self, weights: Mapping[str, TensorMapping]) -> Callable[[str], Tensor | None]:
        """From our name of a trained tensor to its value. Checks that the tensors fit the model."""
        settings, unused = self.settings(weights), set(self._tensors) - {name for _, name in self._tables(weights)}

        @functools.cache
        def take(name: str, shape: tuple[int, ...]) -> Tensor:
            unused.discard(name)
            return self._checked(name, shape)

        factors = dict(_linears_factors(weights, settings, take))
        order = {
            f"{PREFIX}{table_module(weights, table)}.{adapter_extras.ROWS}": tokens
            for table, tokens in self._tokens_by_table(weights).items()
        }
        for each in adapter_extras.other_tensors(weights, settings):
            if each.key not in factors:
                values = take(each.name, each.shape[::-1]).t() if each.is_transposed else take(each.name, each.shape)
                tokens = order.get(each.name)
                factors[each.key] = (
                    values if tokens is None else values[sorted(range(len(tokens)), key=tokens.__getitem__)]
                )
        if settings.ties_head:  # Saved beside the frozen copies, and never loaded.
            unused.discard(f"{PREFIX}{LM_HEAD}.{adapter_extras.ROWS}")
        if unused:
            cure = "Merge it with PEFT" if ".lora_" not in min(unused) else _SAME_EVERYWHERE
            raise self._error(f"the model has no place for {min(unused)}. {cure}")
        return factors.get

    def _checked(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise self._error(f"it lacks {name}. {_SAME_EVERYWHERE}")
        if tensor.shape != shape:
            raise self._error(f"{name} has shape {tuple(tensor.shape)}, not {shape}. Use the model it was made for")
        if not tensor.isfinite().all():
            raise self._error(f"{name} holds NaN or infinity. Use an earlier one")
        return tensor

    def _error(self, problem: str) -> UserError:
        return UserError(f"--lora-load {self._name}: {problem}.")


def _linears_factors(
    weights: Mapping[str, TensorMapping], settings: AdapterSettings, take: Callable[[str, tuple[int, ...]], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    for module, names in adapters.adapted_modules(weights.values(), settings):
        parameter, rank = module.weight.parameter, settings.size_at(module.places[0]).rank
        parts = zip(parameter.projections, parameter.parts, strict=True)
        rows = sum(size for name, size in parts if name in module.projections)
        count, own = (parameter.experts, parameter.expert or 0) if module.is_stacked else (1, 0)
        down = take(peft_name(module, "A", settings.targets), (count * rank, parameter.columns or 0)).chunk(count)[own]
        up = take(peft_name(module, "B", settings.targets), (rows, count * rank))[:, own::count]
        for (a, b), part in zip(names, module.weight.split(up, module.source), strict=True):
            yield from ((a, down), (b, part))
        if settings.dora:
            lengths = module.weight.split(take(module.magnitudes, (rows,))[:, None], module.source)
            yield from (
                (adapters.magnitude_name(b), part.flatten()) for (_, b), part in zip(names, lengths, strict=True)
            )
