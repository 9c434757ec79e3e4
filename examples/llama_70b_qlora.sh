#!/usr/bin/env bash
# QLoRA on a Llama of 70B parameters, over four stages on devices of 64 GB.
#   examples/llama_70b_qlora.sh MODEL DATA SAVE_DIR [FLAGS]
set -euo pipefail

torchrun --nproc_per_node 4 posttrain_gpt.py \
    --hf-model "${1:?name a model}" --data-path "${2:?name the data}" --save "${3:?name a folder}" \
    --qlora --lora-r 16 --bf16 --pack --seq-length 4096 --global-batch-size 16 --epochs 1 \
    --pipeline-model-parallel-size 4 \
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 "${@:4}"
