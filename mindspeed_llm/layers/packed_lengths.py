"""The packed-sequence lengths of the micro-batch being computed."""

from typing import Any

# Not thread-local: on an accelerator, recomputation runs on autograd's own thread.
_lengths: Any = None


def get_actual_seq_len_list() -> Any:
    return _lengths


def set_actual_seq_len_list(actual_seq_len: Any) -> None:
    global _lengths
    _lengths = actual_seq_len
