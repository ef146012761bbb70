#!/usr/bin/env bash
# Trains on two nodes of eight GPUs. From the checkout: sbatch examples/train.sbatch [arguments of train.py]
#SBATCH --job-name=distfp8
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
#SBATCH --requeue
set -euo pipefail

# GPUs are asked for by node: with --gpus-per-task a rank cannot see, and so cannot map, its neighbours'.
# Tensor parallelism stays inside a node. A requeued job keeps its number, so it finds its checkpoint.
srun --kill-on-bad-exit=1 python examples/train.py --size 1b --tp 8 --cp 2 --steps 1000 \
    --checkpoint "checkpoints/$SLURM_JOB_ID" "$@"
