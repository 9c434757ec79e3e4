#!/usr/bin/env bash
# Continued pretraining of DeepSeek-V2-Lite, with latent attention and 64 experts, on two hosts with 8 devices of 64 GB.
#   MASTER=first-host examples/deepseek_moe.sh MODEL DATA SAVE_DIR [FLAGS]
set -euo pipefail

torchrun --nnodes 2 --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint "${MASTER:-localhost}:29500" \
    pretrain_gpt.py --hf-model "${1:?name a model}" --data-path "${2:?name the data}" --save "${3:?name a folder}" \
    --data-cache-path "$3/cache" --bf16 --expert-model-parallel-size 8 --use-distributed-optimizer \
    --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-3 \
    --seq-length 4096 --global-batch-size 128 --train-iters 2000 --lr 1e-5 --save-interval 500 "${@:4}"
