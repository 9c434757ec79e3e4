"""Train in bf16 through us and through transformers, on the same batches, and compare the validation losses.

    python scripts/check_convergence.py TEXT [--steps N] [--seq-length N] [--model NAME_OR_DIR]

TEXT is a plain text file, whose last tenth is held out. transformers trains as its Trainer does in bf16, with fp32
weights under autocast. Exits with 1 if the losses differ by more than 1%.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from works import peers
from works.measuring import Setup, metrics_of

from mindspeed_llm import device

RATE, VALIDATION_ROWS = 1e-4, 32


def our_losses(setup: Setup, text: str, steps: int) -> tuple[list[float], dict[bool, list[torch.Tensor]]]:
    """Before and after. And the batches, by whether they were trained on."""
    from mindspeed_llm.training.step import ForwardStep

    batches: dict[bool, list[torch.Tensor]] = {True: [], False: []}
    next_batch = ForwardStep._next_batch

    def recording(self: ForwardStep, samples: object, stage: torch.nn.Module) -> torch.Tensor:
        batches[stage.training].append(batch := next_batch(self, samples, stage))
        return batch

    ForwardStep._next_batch = recording
    sizes = "--seq-length", setup.sequence, "--train-iters", steps, "--eval-samples", VALIDATION_ROWS
    flags = "--lr", RATE, "--weight-decay", 0, "--eval-at-start", "--eval-interval", steps
    whole = Path(text).read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        train, valid, cut = Path(folder, "train.txt"), Path(folder, "valid.txt"), len(whole) * 9 // 10
        train.write_text(whole[:cut], encoding="utf-8")
        valid.write_text(whole[cut:], encoding="utf-8")
        metrics = metrics_of(
            "pretrain", *setup.flags, *sizes, *flags, "--train-data-path", train, "--valid-data-path", valid
        )
    batches[False] = batches[False][: len(batches[False]) // 2]  # Both validations took the same ones.
    return [line["validation_loss"] for line in metrics if "validation_loss" in line], batches


def their_losses(setup: Setup, batches: dict[bool, list[torch.Tensor]]) -> list[float]:
    peers.widen_products(setup)
    model = peers.load(replace(setup, fp32=True))

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(model.device.type, torch.bfloat16):
            logits = model(input_ids=batch[0], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[1].flatten())

    @torch.no_grad()
    def validate() -> float:
        return float(torch.stack([loss_of(batch) for batch in batches[False]]).mean())

    before, optimizer = validate(), torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(batches[True]))
    for batch in batches[True]:
        loss_of(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return [before, validate()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seq-length", type=int, default=128, help="tokens in a step (default: 128)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    if not Path(options.text).is_file():
        parser.error(f"{options.text} is not a file")
    setup = Setup(options.model, options.seq_length)
    ours, batches = our_losses(setup, options.text, options.steps)
    print(f"on {device.current().describe()}\nmindspeed_llm: {ours[0]:.4f} to {ours[-1]:.4f}", flush=True)
    theirs = their_losses(setup, batches)
    print(f"transformers: {theirs[0]:.4f} to {theirs[-1]:.4f}\ndifference: {ours[-1] / theirs[-1] - 1:+.2%}")
    sys.exit(not abs(ours[-1] / theirs[-1] - 1) <= 0.01)


if __name__ == "__main__":
    main()
