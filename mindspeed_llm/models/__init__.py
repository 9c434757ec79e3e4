"""Model families as tables, and the Megatron model that is built from them."""
