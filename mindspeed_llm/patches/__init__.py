"""What we change in Megatron, one module per subject. Each has a `PATCHES` tuple, which `megatron_adaptor` applies."""

# First, because loading Megatron imports this package's modules.
import megatron.core  # noqa: F401
