#!/usr/bin/env bash
# sbatch examples/slurm.sbatch adapter=qwen2_5_vl data.path=train.jsonl reward=number output=/shared/runs/mine
#
# One torchrun per machine. The output must be on a file system that all machines share. Five minutes before the time
# limit the run saves and stops, and submitting the same line again continues it.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# How long torchrun lets the ranks finish their step and save. It would otherwise kill them after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280

# Some versions of srun do not take the cores per task from sbatch, and would give all of a machine's ranks one.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "$first:$((20000 + SLURM_JOB_ID % 10000))" --rdzv-id "$SLURM_JOB_ID" \
  -m vla_rl.train parallel=hsdp "$@"
