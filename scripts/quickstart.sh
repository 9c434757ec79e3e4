#!/usr/bin/env bash
# Continues pretraining SmolLM2-135M over two ranks, and shows the validation loss before and after.
#   scripts/quickstart.sh [FILE] [FLAGS]
# FILE is text or JSON Lines; without it, the text is Python's language reference. FLAGS go to `mindspeed-llm pretrain`.
set -euo pipefail

text=
if [ $# -gt 0 ] && [[ $1 != -* ]]; then
    text=$1
    shift
    if [ ! -f "$text" ]; then
        echo "error: there is no file $text. Name a text or JSON Lines file, or nothing." >&2
        exit 2
    fi
fi

source "$(dirname "$0")/environment.sh"
mkdir -p "$root/runs"
run=$(mktemp -d "$root/runs/quickstart-XXXX")

if [ -z "$text" ]; then
    text=$run/python-reference.txt
    python - "$text" <<'PYTHON'
import pathlib, sys
from pydoc_data.topics import topics

# Topics repeat each other's paragraphs, which would put validation text in the training set.
paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
pathlib.Path(sys.argv[1]).write_text("\n\n".join(paragraphs), encoding="utf-8")
PYTHON
fi

device=$(python -c 'import torch; print("cuda" if torch.cuda.device_count() >= 2 else "cpu")')
mindspeed-llm pretrain --nproc 2 --device "$device" \
    --hf-model HuggingFaceTB/SmolLM2-135M --data-path "$text" --split 95,5,0 \
    --seq-length 256 --micro-batch-size 2 --train-iters 20 --lr 1e-4 \
    --eval-at-start --eval-samples 16 \
    --metrics-file "$run/metrics.jsonl" --save "$run/checkpoint" --no-save-optim "$@"

python - "$run/metrics.jsonl" <<'PYTHON'
import json, sys

losses = [line["validation_loss"] for line in map(json.loads, open(sys.argv[1])) if "validation_loss" in line]
if len(losses) > 1:
    print(f"\nValidation loss: {losses[0]:.4f} before, {losses[-1]:.4f} after.")
PYTHON
echo "The model and its metrics are in $run. To score other text with it:"
printf '  %q evaluate --load %q --data-path FILE\n' "$venv/bin/mindspeed-llm" "$run/checkpoint"
