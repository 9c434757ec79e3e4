#!/usr/bin/env bash
# Training that outlives its time limit and its failures. Submit it from the repository's root.
#   sbatch examples/slurm.sh MODEL DATA SAVE_DIR [FLAGS]
#SBATCH --nodes 2 --ntasks-per-node 1 --gpus-per-node 8 --requeue --signal TERM@600
set -euo pipefail

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 # Time to save after that signal.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun torchrun --nnodes "$SLURM_NNODES" --nproc_per_node "${RANKS:-8}" --max-restarts 3 \
    --rdzv_backend c10d --rdzv_endpoint "$first:29500" --rdzv_id "$SLURM_JOB_ID" \
    pretrain_gpt.py --hf-model "${1:?name a model}" --data-path "${2:?name the data}" --save "${3:?name a folder}" \
    --data-cache-path "$3/cache" --metrics-file "$3/metrics.jsonl" --bf16 --use-distributed-optimizer \
    --tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 4 \
    --seq-length 32768 --global-batch-size 32 --train-iters 2000 --lr 2e-5 \
    --save-interval 100 --async-save --keep-last 3 "${@:4}"
