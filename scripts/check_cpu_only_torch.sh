#!/usr/bin/env bash
# Installs the project beside conda-forge's CPU-only torch, which like Ascend's has no triton, and trains briefly.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
prefix=$root/.venv-cpu-only

if [ ! -x "$prefix/bin/python" ]; then
    if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "error: this check needs micromamba, mamba or conda. Install one, and run it again." >&2
        exit 1
    fi
    "$conda" create -y -q -p "$prefix" --override-channels -c conda-forge python=3.12 pip "pytorch-cpu>=2.11,<2.15"
fi
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
# From a copy, so that this can run beside another install from the checkout.
mkdir "$folder/source"
cp -R "$root"/{mindspeed_llm,pyproject.toml,README.md} "$folder/source"
"$prefix/bin/python" -m pip install --quiet --no-compile "$folder/source"
"$prefix/bin/python" -c '
import importlib.util, torch
assert torch.version.cuda is None and importlib.util.find_spec("triton") is None, "this torch is not CPU-only"'

# With experts and latent attention, which reach the most of Megatron's code.
timeout 300 "$prefix/bin/mindspeed-llm" pretrain --nproc 2 --expert-model-parallel-size 2 --bf16 \
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --position-embedding-type rope --disable-bias-linear \
    --multi-latent-attention --kv-lora-rank 8 --num-experts 2 --moe-token-dispatcher-type alltoall \
    --vocab-size 100 --mock-data --split 100,0,0 --seq-length 32 --train-iters 20 --lr 1e-2 \
    --data-cache-path "$folder" --save "$folder/checkpoint" --json >"$folder/steps.jsonl" 2>"$folder/log" ||
    { cat "$folder/log" >&2; exit 1; }
"$prefix/bin/python" -c '
import json, sys
first, *_, last = (json.loads(line)["loss"] for line in sys.stdin)
print(f"On a CPU-only torch the loss went from {first:.3f} to {last:.3f}.")
sys.exit(not last < first)' <"$folder/steps.jsonl"
