"""Patches a pip-installed Megatron when it loads. Importing this package is all that a program needs to do."""

__version__ = "0.1.0"

from mindspeed_llm import megatron_adaptor

__all__ = ["__version__", "megatron_adaptor"]
