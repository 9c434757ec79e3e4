"""Tasks that srun starts become ranks, as if torchrun had started them."""

import os
import re

_FIRST_PORT, _PORTS = 20_000, 10_000


def first_host(hosts: str) -> str:
    """Of a list such as `gpu[03-07,11],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def adopt_task() -> bool:
    """Whether this is one of several tasks. If so, sets the variables that ranks meet by."""
    given = os.environ
    if int(given.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return False
    given.update(
        RANK=given["SLURM_PROCID"], WORLD_SIZE=given["SLURM_STEP_NUM_TASKS"], LOCAL_RANK=given["SLURM_LOCALID"]
    )
    given.setdefault("MASTER_ADDR", first_host(given["SLURM_STEP_NODELIST"]))
    # Jobs that share a host must not share a port.
    given.setdefault(
        "MASTER_PORT", str(_FIRST_PORT + (7 * int(given["SLURM_JOB_ID"]) + int(given["SLURM_STEP_ID"])) % _PORTS)
    )
    return True
