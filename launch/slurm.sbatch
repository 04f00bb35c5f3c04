#!/usr/bin/env bash
# Slurm, one torchrun on each node:  sbatch --nodes 2 launch/slurm.sbatch model=roberta data=train.csv
# Submit it from a shell in which safetrain's environment is active. Flags given to sbatch replace the lines below.
#SBATCH --job-name safetrain
#SBATCH --nodes 1
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --cpus-per-task 32
#SBATCH --time 04:00:00
#SBATCH --signal USR1@300
#SBATCH --requeue
set -euo pipefail

# The batch script runs on the first node. Jobs that share it get different ports.
export MASTER_ADDR="${MASTER_ADDR:-$SLURMD_NODENAME}"
export MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"

# Five minutes before the limit Slurm sends SIGUSR1. torchrun passes it on, and gives the ranks this long to save.
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 PET_SHUTDOWN_TIMEOUT="${SAVE_SECONDS:-300}"

# The single quotes leave SLURM_NODEID to each node's own shell, and the settings arrive untouched as its arguments.
exec srun bash -c 'exec torchrun --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" \
  --nproc-per-node "${NPROC:-gpu}" --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" \
  -m safetrain "$@"' safetrain "$@"
