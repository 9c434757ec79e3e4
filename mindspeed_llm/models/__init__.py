"""Model families as tables, and the Megatron model that is built from them."""

from mindspeed_llm.models.family import Family
from mindspeed_llm.models.llama import LLAMA

# By the model_type of their config.json.
FAMILIES: dict[str, Family] = {"llama": LLAMA}
