#!/usr/bin/env bash
# A full fine-tune on chats, then DPO with LoRA on pairs, with the fine-tuned model as the reference.
#   examples/sft_then_dpo.sh MODEL CHATS PAIRS SAVE_DIR [FLAGS]
set -euo pipefail
: "${4:?name a model, the chats, the pairs and a folder}"

mindspeed-llm finetune --hf-model "$1" --data-path "$2" --save "$4/sft" --bf16 "${@:5}"
mindspeed-llm finetune --load "$4/sft" --stage dpo --lora-r 16 --data-path "$3" --save "$4/dpo" --bf16 "${@:5}"
mindspeed-llm export --load "$4/dpo" --output "$4/model"
