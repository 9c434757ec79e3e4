"""Setting glibc's heap up for a CPU's tensors, which can be done only as a process starts."""

import os
import platform
import sys

from mindspeed_llm import device

_VARIABLE = "GLIBC_TUNABLES"
_SETTINGS = {
    # Aligning a tensor leaves crumbs on both sides of it. The caches of small blocks hold on to them, so the freed
    # tensor can never merge with its neighbours. That wastes over half as much again as the activations take.
    "tcache_count": 0,
    "mxfast": 0,
    # Against page faults: huge pages, and a heap that each step does not give back and fetch again.
    "hugetlb": 1,
    "trim_threshold": 2**40,
    "mmap_threshold": 2**25,
}


def lean_environment() -> dict[str, str]:
    """This process's environment with our settings, unless the user has chosen, or tensors may live elsewhere."""
    tunables = os.environ.get(_VARIABLE, "")
    if "glibc.malloc.tcache_count" in tunables or platform.libc_ver()[0] != "glibc" or device.has_driver():
        return dict(os.environ)
    ours = ":".join(f"glibc.malloc.{name}={value}" for name, value in _SETTINGS.items())
    return os.environ | {_VARIABLE: f"{ours}:{tunables}".rstrip(":")}


def restart_with_lean_heap() -> None:
    words, environment = sys.argv[1:], lean_environment()
    has_only_begun = "torch" not in sys.modules and words and sys.orig_argv[-len(words) :] == words
    if has_only_begun and environment != dict(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
