#!/usr/bin/env bash
# A small model from random weights over two tensor-parallel ranks, with the embedding's and the head's options on.
# Run it again after an interruption, and it resumes.
#   examples/from_scratch.sh TEXT_FILE SAVE_DIR [FLAGS]
set -euo pipefail

mindspeed-llm pretrain --nproc 2 --tensor-model-parallel-size 2 --sequence-parallel \
    --num-layers 4 --hidden-size 128 --num-attention-heads 4 --num-query-groups 2 \
    --normalization RMSNorm --swiglu --position-embedding-type rope --disable-bias-linear \
    --hidden-dropout 0 --attention-dropout 0 \
    --embed-layernorm --embedding-multiplier-scale 2 --output-layer-slice-num 3 \
    --tokenizer-model HuggingFaceTB/SmolLM2-135M --data-path "${1:?name a text file}" \
    --seq-length 128 --micro-batch-size 4 --train-iters 60 --lr 3e-3 --lr-warmup-iters 5 \
    --save "${2:?name a folder to save in}" --save-interval 20 --eval-interval 20 "${@:3}"
