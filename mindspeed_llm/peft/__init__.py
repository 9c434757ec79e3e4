"""LoRA and QLoRA on Megatron's linears."""
