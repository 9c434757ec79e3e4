"""Train SmolLM2-135M with QLoRA through us and through PEFT, and compare the loss on held-out answers.

    python scripts/check_qlora_quality.py TRAIN.jsonl TEST.jsonl [--steps N] [--batch N]

The files hold `question` and `answer`, as GSM8K's do. Each side starts its own adapters and shuffles for itself, over
the same first STEPS x BATCH records. Exits with 1 if our loss is more than 2% above PEFT's.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import peers
import torch
from transformers import AutoTokenizer

MODEL, RATE = "HuggingFaceTB/SmolLM2-135M", 5e-4


def our_losses(train: list[str], test: str, batch: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "train.jsonl").write_text("\n".join(train), encoding="utf-8")
        flags = f"--qlora --lr {RATE} --weight-decay 0 --micro-batch-size {batch} --eval-at-start --full-validation"
        data = ["--train-data-path", f"{folder}/train.jsonl", "--valid-data-path", test, "--data-cache-path", folder]
        command = [sys.executable, "-m", "mindspeed_llm", "finetune", "--hf-model", MODEL, "--json", *data]
        output = subprocess.run([*command, *flags.split()], check=True, stdout=subprocess.PIPE, text=True).stdout
    return [line["validation_loss"] for line in map(json.loads, output.splitlines()) if "validation_loss" in line]


def peft_loss(train: list[str], test: list[str], batch: int) -> float:
    torch.manual_seed(0)
    model, tokenizer = peers.load(MODEL, torch.float32, qlora=True), AutoTokenizer.from_pretrained(MODEL)

    def summed_loss(line: str) -> tuple[torch.Tensor, int]:
        """In our default chat template, which this model's tokenizer lacks."""
        record = json.loads(line)
        prompt = f"### User:\n{record['question']}\n\n### Assistant:\n"
        given = len(tokenizer(prompt).input_ids)
        ids = tokenizer(prompt + record["answer"] + tokenizer.eos_token, return_tensors="pt").input_ids.to(model.device)
        logits = model(input_ids=ids, use_cache=False).logits[0, given - 1 : -1]
        return torch.nn.functional.cross_entropy(logits, ids[0, given:], reduction="sum"), len(logits)

    adapters, steps = [each for each in model.parameters() if each.requires_grad], len(train) // batch
    optimizer = torch.optim.AdamW(adapters, lr=RATE, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    train = random.Random(0).sample(train, len(train))
    for step in range(steps):
        losses, counts = zip(*map(summed_loss, train[step * batch : (step + 1) * batch]), strict=True)
        (sum(losses) / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        losses, counts = zip(*map(summed_loss, test), strict=True)
    return float(sum(losses) / sum(counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=4)
    options = parser.parse_args()
    train, test = (Path(name).read_text(encoding="utf-8").strip().split("\n") for name in (options.train, options.test))
    train = train[: options.steps * options.batch]
    before, ours = our_losses(train, options.test, options.batch)
    print(f"before: {before:.4f}\nmindspeed_llm: {ours:.4f}", flush=True)
    theirs = peft_loss(train, test, options.batch)
    print(f"PEFT: {theirs:.4f}\ndifference: {ours / theirs - 1:+.2%}")
    sys.exit(ours > 1.02 * theirs)


if __name__ == "__main__":
    main()
