"""Keeping glibc's heap from fragmenting under a CPU's tensors.

Aligning a tensor leaves crumbs on both sides of it. glibc's caches of small blocks hold on to them, so the freed
tensor can never merge with its neighbours, nor hold another of its own size. That wastes over half as much again as
the activations take. The per-thread cache can be switched off only when a process starts. So can huge pages be asked
for, which spare large tensors most of their page faults.
"""

import os
import platform
import sys

from mindspeed_llm import device

_VARIABLE, _SETTING = "GLIBC_TUNABLES", "glibc.malloc.tcache_count"


def lean_environment() -> dict[str, str]:
    """This process's environment with the caches off, unless the user has chosen, or tensors may live elsewhere."""
    tunables = os.environ.get(_VARIABLE, "")
    if _SETTING in tunables or platform.libc_ver()[0] != "glibc" or device.has_driver():
        return dict(os.environ)
    return os.environ | {_VARIABLE: f"{tunables}:{_SETTING}=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1".lstrip(":")}


def restart_without_thread_cache() -> None:
    words, environment = sys.argv[1:], lean_environment()
    has_only_begun = "torch" not in sys.modules and words and sys.orig_argv[-len(words) :] == words
    if has_only_begun and environment != dict(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
