#!/usr/bin/env bash
# Continued pretraining on 8 GPUs per host. Run it on every host, from the repository's root, on a shared file system.
#   HOSTS=2 MASTER=first-host examples/cluster.sh MODEL DATA SAVE_DIR [FLAGS]
set -euo pipefail

torchrun --nnodes "${HOSTS:-1}" --nproc_per_node "${RANKS:-8}" \
    --rdzv_backend c10d --rdzv_endpoint "${MASTER:-localhost}:29500" \
    pretrain_gpt.py --hf-model "${1:?name a model}" --data-path "${2:?name the data}" --save "${3:?name a folder}" \
    --data-cache-path "$3/cache" --bf16 \
    --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 \
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
    --seq-length 4096 --global-batch-size 256 --train-iters 10000 \
    --lr 2e-5 --lr-warmup-iters 100 --lr-decay-style cosine \
    --save-interval 500 --eval-interval 500 --tensorboard-dir "$3/tensorboard" "${@:4}"
