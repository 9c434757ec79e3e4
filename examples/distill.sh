#!/usr/bin/env bash
# SmolLM2-135M-Instruct answers support tickets, and learns from SmolLM2-360M-Instruct what it should have said.
# The validation loss is the reverse KL on its answers to held-out tickets.
#   examples/distill.sh SAVE_DIR [FLAGS]
set -euo pipefail

mindspeed-llm finetune --stage distill --distill-on-policy --save "${1:?name a folder}" \
    --hf-model HuggingFaceTB/SmolLM2-135M-Instruct --teacher HuggingFaceTB/SmolLM2-360M-Instruct \
    --data-path "$(dirname "$0")/tickets.csv" --map-keys question=ticket --split 80,20,0 --split-method random \
    --lora-r 16 --lr 1e-3 --max-new-tokens 12 --train-iters 12 --eval-at-start --eval-interval 6 "${@:2}"
