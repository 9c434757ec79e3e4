"""Running Megatron's `pretrain()`: the forward step, the datasets, the metrics and what checkpoints remember."""
