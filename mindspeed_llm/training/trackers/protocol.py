"""What a job tells a tracker's process, in lines of JSON: a `Run`, any number of `Row`s, and whether it failed."""

from dataclasses import dataclass, field

from mindspeed_llm.training.trackers.redaction import Value

# How long a tracker gets to send what is left, once the job has ended.
GRACE_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Run:
    """
    Attributes:
        id: The same after a resume.
        folder: For the tracker's own files.
        first_iteration: How many steps the run had taken at this start.
        entity: Only W&B has one.
    """

    tracker: str
    id: str
    project: str
    name: str
    folder: str
    first_iteration: int
    settings: dict[str, Value]
    entity: str | None = None
    is_verbose: bool = False


@dataclass(frozen=True)
class Row:
    iteration: int
    seconds: float  # Since the epoch.
    scalars: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
