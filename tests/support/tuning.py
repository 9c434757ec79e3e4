"""Model-written chats and pairs for the tiny Llama, their tokens worked out by hand, and PEFT as an oracle."""

import json
import random

import torch
from transformers import BitsAndBytesConfig, LlamaForCausalLM

from tests.support.tiny import BOS, EOS, WORDS

# Each turn is its role's word, its text, </s>, and one more word that is never trained.
TEMPLATE = (
    "<s>{% for m in messages %} {{ {'system': 'w0', 'user': 'w1', 'assistant': 'w2'}[m.role] }} {{ m.content }}</s> w3"
    "{% endfor %}{% if add_generation_prompt %} w2{% endif %}"
)
PLAIN_ADAM = ("--lr", 1e-3, "--lr-decay-style", "constant", "--weight-decay", 0, "--seq-length", 128)
# For comparing layouts and devices. Now and then a gradient is near Adam's default epsilon, 1e-8, where its
# rounding moves that weight by 1e-5 or more.
STEADY_EPSILON = ("--adam-eps", 1e-6)
STEADY_ADAM = (*PLAIN_ADAM, *STEADY_EPSILON)


def words(generator, longest):
    return " ".join(f"w{generator.randrange(4, WORDS)}" for _ in range(generator.randint(1, longest)))


def turn(role, content):
    return {"role": role, "content": content}


def chats(count, seed=0):
    generator = random.Random(seed)
    roles = ("user", "assistant")
    return [
        {"messages": [turn(role, words(generator, 14)) for role in roles * generator.randint(1, 3)]}
        for _ in range(count)
    ]


def pairs(count, seed=0):
    generator = random.Random(seed)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{key: [turn(role, words(generator, 11))] for key, role in roles.items()} for _ in range(count)]


def save_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def ids_and_labels(messages):
    ids, labels = [BOS], [-100]
    for message in messages:
        text = [int(word[1:]) + 3 for word in message["content"].split()] + [EOS]
        is_answer = message["role"] == "assistant"
        ids += [5 if is_answer else 4, *text, 6]
        labels += [-100, *(text if is_answer else [-100] * len(text)), -100]
    return torch.tensor([ids]), torch.tensor([labels])


def answer_loss(model, records):
    """Each chat by itself, weighted by its trained tokens; and how many those are."""
    total, count = 0, 0
    for ids, labels in (ids_and_labels(record["messages"]) for record in records):
        total += torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], labels[0, 1:], reduction="sum")
        count += int((labels >= 0).sum())
    return total / count, count


def load(folder, adapter=None, *, quantized=False):
    from peft import PeftModel

    options = {}
    if quantized:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
        options = {"quantization_config": nf4, "use_kernels": False}
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    for module in model.modules():
        # On some CPUs bitsandbytes would repack the weight at the first evaluation, and spoil it.
        module.support_avx512bf16_for_cpu = False
    return (model if adapter is None else PeftModel.from_pretrained(model, adapter, is_trainable=True)).train()


def save_adapter(model_folder, folder, targets="all-linear", **options):
    """B starts away from zero, or A would get no gradient and merging would change nothing."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    config = LoraConfig(r=3, lora_alpha=5, target_modules=targets, task_type="CAUSAL_LM", **options)
    model = get_peft_model(load(model_folder), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return folder


def train(model, loss_of, steps):
    """Returns the losses and the gradient norms, under `PLAIN_ADAM`."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-3, weight_decay=0)
    losses, norms = [], []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1.0).item())
        optimizer.step()
    return losses, norms


@torch.no_grad()
def logits(model):
    return model(ids_and_labels(chats(1, seed=9)[0]["messages"])[0]).logits


def decode_nf4(packed, values, scales, shape):
    """Two codes a byte, high nibble first; one scale for each 64."""
    packed, count = packed.flatten().long(), shape[0] * shape[1]
    codes = torch.stack([packed >> 4, packed & 15], 1).flatten()[:count]
    return (values[codes] * scales.repeat_interleave(64)[:count]).view(shape)
