#!/usr/bin/env bash
# Fine-tuning a Llama of 8B parameters on packed rows of 131,072 tokens, on two hosts with 8 devices of 64 GB.
#   MASTER=first-host examples/long_context.sh MODEL DATA SAVE_DIR [FLAGS]
set -euo pipefail

torchrun --nnodes 2 --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint "${MASTER:-localhost}:29500" \
    posttrain_gpt.py --hf-model "${1:?name a model}" --data-path "${2:?name the data}" --save "${3:?name a folder}" \
    --data-cache-path "$3/cache" --bf16 --pack --seq-length 131072 --global-batch-size 4 --epochs 1 \
    --tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer \
    --context-parallel-size 8 --context-parallel-algo hybrid_cp_algo --ulysses-degree-in-cp 4 \
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 "${@:4}"
