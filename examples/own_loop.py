"""The patches under a training loop of your own: `python examples/own_loop.py`."""

import mindspeed_llm  # noqa: F401  # isort: skip

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

from mindspeed_llm.config import LayerSettings

dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel()
tensor_parallel.model_parallel_cuda_manual_seed(0)

config = TransformerConfig(num_layers=2, hidden_size=32, num_attention_heads=4)
LayerSettings(embed_layernorm=True, output_layer_slice_num=3, unpadded_vocab_size=101).attach(config)
model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=128, max_sequence_length=16).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

positions = torch.arange(16, device="cuda")[None]
for step in range(10):
    # With labels, the model returns each token's loss without building the logits.
    loss = model(positions, positions, None, labels=positions + 1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()
