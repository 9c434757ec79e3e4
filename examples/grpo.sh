#!/usr/bin/env bash
# GRPO with LoRA teaches a small model to answer support tickets in about 20 characters. The tickets are model-written.
#   examples/grpo.sh SAVE_DIR [FLAGS]
set -euo pipefail

mindspeed-llm finetune --stage grpo --hf-model HuggingFaceTB/SmolLM2-135M-Instruct --save "${1:?name a folder}" \
    --data-path "$(dirname "$0")/tickets.csv" --map-keys question=ticket --split 80,20,0 --split-method random \
    --reward length:20 --grpo-prompts-per-step 2 --grpo-group-size 8 --max-new-tokens 16 \
    --lora-r 16 --lr 4e-4 --lr-decay-style constant --train-iters 20 --eval-at-start --eval-interval 10 "${@:2}"
