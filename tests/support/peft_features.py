"""PEFT's adapters with its further options, from non-zero starts, and their gradients under PEFT's own names."""

import json

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file

from tests.support import families, tuning
from tests.support.commands import PLAIN_SGD, SGD_RATE, export, finetune

CHATS = tuning.chats(6, seed=2)
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
WEIGHTS = "adapter_model.safetensors"


def data_flags(folder, records=CHATS):
    """Every step sees all of the records."""
    path = tuning.save_records(folder / "chats.jsonl", records)
    return "--data-path", path, "--split", "100,0,0", "--seq-length", 128, "--global-batch-size", 8


def save_adapter(model, folder, targets=LINEARS, **options):
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, target_modules=targets, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def loss_and_gradients(model, adapter, records=CHATS):
    model = PeftModel.from_pretrained(model, adapter, is_trainable=True)
    loss = families.answer_loss(model, records)
    loss.backward()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.grad
    return loss.item(), get_peft_model_state_dict(model, save_embedding_layers=False)


def assert_step_equals_pefts(model, adapter, folder, *flags, ranks=1):
    loss, expected = loss_and_gradients(model, adapter)
    out = folder / "step"
    run = finetune("--lora-load", adapter, *data_flags(folder), *PLAIN_SGD, "--save", out, *flags, ranks=ranks)
    assert abs(run.series("loss")[0] - loss) <= 1e-5
    before, after = (load_file(each / WEIGHTS) for each in (adapter, export(out, folder / "stepped", "--adapter")))
    tokens = json.loads((adapter / "adapter_config.json").read_text())["trainable_token_indices"]
    for key in (key for key in after if "trainable_tokens" in key):  # We write them in ascending order.
        own = tokens[key.split(".")[-3]] if isinstance(tokens, dict) else tokens
        after[key] = after[key][[sorted(own).index(token) for token in own]]
    families.assert_close_by_norm({key: (before[key] - after[key]) / SGD_RATE for key in after}, expected)
    norm = torch.cat([each.flatten() for each in {each.data_ptr(): each for each in expected.values()}.values()]).norm()
    assert abs(run.series("grad_norm")[0] - norm) <= 1e-5 * norm
