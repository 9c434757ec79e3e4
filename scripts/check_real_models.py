"""Real models against transformers, in fp32: the loss on real text, on one stage and on four, and a QLoRA fine-tune.

    python scripts/check_real_models.py [MODEL ...]

Downloads the models: 1.5 GB for the default three. The text is from Python's own documentation.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "ibm-granite/granite-4.0-350m"]
TEXTS = [topics[name][:1500] for name in ("assert", "pass", "lambda")]
FOUR_STAGES = ["--nproc", "4", "--pipeline-model-parallel-size", "4"]
TOLERANCE = 1e-4


def run(*words: object) -> list[dict[str, float]]:
    command = [sys.executable, "-m", "mindspeed_llm", *map(str, words), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    if result.returncode:
        sys.exit(result.stderr[-3000:])
    return [json.loads(line) for line in result.stdout.splitlines()]


def write_records(path: Path, records: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@torch.no_grad()
def transformers_loss(name: str) -> float:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
    rows = [torch.tensor(ids) for ids in AutoTokenizer.from_pretrained(name)(TEXTS).input_ids]
    logits = torch.cat([model(row[None], use_cache=False).logits[0, :-1] for row in rows])
    return torch.nn.functional.cross_entropy(logits.double(), torch.cat([row[1:] for row in rows])).item()


def check(name: str, folder: Path) -> bool:
    text = write_records(folder / "text.jsonl", [{"text": each} for each in TEXTS])
    expected = transformers_loss(name)
    losses = [
        run("evaluate", "--hf-model", name, "--data-path", text, *layout)[0]["loss"] for layout in ([], FOUR_STAGES)
    ]
    pairs = [{"prompt": each[:150], "completion": each[150:300]} for each in TEXTS]
    data = [
        "--data-path",
        write_records(folder / "samples.jsonl", pairs),
        "--split",
        "100,0,0",
        "--micro-batch-size",
        3,
    ]
    steps = [
        line["loss"] for line in run("finetune", "--hf-model", name, "--qlora", *data, "--epochs", 5, "--lr", 1e-3)
    ]
    print(
        f"| {name} | {expected:.6f} | {losses[0]:.6f} | {losses[1]:.6f} | {steps[0]:.2f} to {steps[-1]:.2f} |",
        flush=True,
    )
    return all(abs(loss - expected) <= TOLERANCE for loss in losses) and steps[-1] < steps[0]


def main() -> None:
    print("| Model | transformers | One stage | Four stages | Five QLoRA steps |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        failed = [name for name in sys.argv[1:] or MODELS if not check(name, Path(folder))]
    if failed:
        sys.exit(f"error: {', '.join(failed)} failed.")


if __name__ == "__main__":
    main()
