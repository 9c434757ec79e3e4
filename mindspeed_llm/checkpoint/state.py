"""What a callback or an objective keeps in a checkpoint, as JSON and safetensors under `state/`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from mindspeed_llm import console
from mindspeed_llm.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

FOLDER = "state"


@dataclass(frozen=True)
class State:
    """
    Attributes:
        values: Small, and fit for JSON. The last rank's are stored.
        parts: Tensors of any size, by the name of their file. Any rank may give some, but no two the same part.
    """

    values: Mapping[str, object]
    parts: Mapping[str, Mapping[str, "Tensor"]] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredState:
    """Every rank can read every part, so a run in another layout can deal them out anew."""

    folder: Path
    name: str
    values: dict[str, Any]

    @classmethod
    def find(cls, checkpoint: Path, name: str) -> Self | None:
        file = checkpoint / FOLDER / f"{name}.json"
        if not file.is_file():
            return None
        try:
            return cls(file.parent, name, dict(json.loads(file.read_bytes())))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{file} is damaged. Restore it, or go back to an earlier checkpoint.") from error

    def part_names(self) -> list[str]:
        return sorted(path.stem for path in (self.folder / self.name).glob("*.safetensors"))

    def part(self, name: str) -> dict[str, "Tensor"]:
        """On the host."""
        from safetensors.torch import load_file

        return load_file(self.folder / self.name / f"{name}.safetensors")


class Stateful(ABC):
    """A base for a job's callbacks and its forward step. Every rank makes each call.

    Attributes:
        state_name: Its files' name.
        belongs_to_folder: The state comes back only from `--save`, and not when `--load` continues another folder.
    """

    state_name: ClassVar[str]
    belongs_to_folder: ClassVar[bool] = False

    @abstractmethod
    def state_to_save(self) -> State:
        """It is copied at once, so it may change while the checkpoint is being written."""

    @abstractmethod
    def restore_state(self, stored: StoredState) -> None:
        """Before Megatron starts, if the run continues a checkpoint that has this state."""


def restore(owners: Iterable[Stateful], checkpoint: Path, *, is_own_run: bool) -> None:
    for owner in owners:
        if (is_own_run or not owner.belongs_to_folder) and (stored := StoredState.find(checkpoint, owner.state_name)):
            owner.restore_state(stored)


def files_of(owners: Iterable[Stateful]) -> dict[str, bytes]:
    """This rank's, by their paths in the checkpoint."""
    from safetensors.torch import save

    files = {}
    for owner in owners:
        state, stem = owner.state_to_save(), f"{FOLDER}/{owner.state_name}"
        if console.is_speaker():
            files[f"{stem}.json"] = json.dumps(state.values, indent=1).encode()
        for name, tensors in state.parts.items():
            copies = {key: each.detach().to("cpu", copy=True).contiguous() for key, each in tensors.items()}
            files[f"{stem}/{name}.safetensors"] = save(copies)
    return files
