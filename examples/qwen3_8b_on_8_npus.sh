#!/usr/bin/env bash
# Continued pretraining of Qwen3-8B on one host with 8 NPUs of 64 GB, in MindSpeed-LLM's flags.
#   examples/qwen3_8b_on_8_npus.sh MODEL DATA SAVE_DIR [FLAGS]
set -euo pipefail
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True

torchrun --nproc_per_node 8 pretrain_gpt.py \
    --load "${1:?name a model}" --enable-hf2mg-convert --model-type-hf qwen3 \
    --data-path "${2:?name the data}" --handler-name GeneralPretrainHandler --append-eod --split 100,0,0 \
    --save "${3:?name a folder}" --save-interval 500 --bf16 \
    --tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer --overlap-grad-reduce \
    --seq-length 4096 --micro-batch-size 1 --global-batch-size 64 --train-iters 2000 \
    --lr 1e-5 --min-lr 1e-6 --lr-decay-style cosine --lr-warmup-fraction 0.01 --log-throughput "${@:4}"
