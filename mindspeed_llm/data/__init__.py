"""From users' files to Megatron's datasets."""
