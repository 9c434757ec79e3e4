#!/usr/bin/env bash
# QLoRA over two tensor-parallel ranks and two pipeline stages, then both kinds of export.
# The model needs an even number of heads, which SmolLM2-135M has not.
#   examples/qlora.sh MODEL DATA SAVE_DIR [FLAGS]
set -euo pipefail

mindspeed-llm finetune --nproc 4 --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 \
    --hf-model "${1:?name a model}" --data-path "${2:?name the data}" --save "${3:?name a folder}" \
    --qlora --lora-r 16 --bf16 --pack --epochs 1 "${@:4}"
mindspeed-llm export --load "$3" --output "$3/merged"
mindspeed-llm export --load "$3" --output "$3/adapter" --adapter
