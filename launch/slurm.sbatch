#!/usr/bin/env bash
# Slurm, one torchrun on each node:  sbatch --nodes 2 launch/slurm.sbatch model=roberta data=train.csv
# Submit it from a shell in which safetrain's environment is active. Flags given to sbatch replace the lines below.
#SBATCH --job-name safetrain
#SBATCH --nodes 1
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --cpus-per-task 32
#SBATCH --mem 0
#SBATCH --time 04:00:00
#SBATCH --signal USR1@300
#SBATCH --requeue
#SBATCH --open-mode append
set -euo pipefail

# The batch script runs on the first node. Jobs that share it get different ports.
export MASTER_ADDR="${MASTER_ADDR:-$SLURMD_NODENAME}"
export MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
# Some versions of srun do not inherit this from sbatch, and give each task one core.
export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"
# A job that comes back goes on from its own last checkpoint, wherever the first attempt was told to start.
if [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ]; then set -- "$@" resume=auto; fi

# The single quotes leave SLURM_NODEID to each node's own shell, and the settings arrive untouched as its arguments.
status=0
srun bash -c 'exec python -P -m safetrain.cli.supervise torchrun --nnodes "$SLURM_JOB_NUM_NODES" \
  --node-rank "$SLURM_NODEID" --nproc-per-node "${NPROC:-gpu}" \
  --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" -m safetrain "$@"' safetrain "$@" || status=$?

# Five minutes before the time limit Slurm sends SIGUSR1, and the ranks save. Slurm itself requeues only after
# preemption or the failure of a node. The limit ends a job that never gets as far as a checkpoint.
if [ "$status" -eq $((128 + $(kill -l USR1))) ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${MAX_REQUEUES:-20}" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
