#!/usr/bin/env bash
# One machine, one rank for each GPU:  launch/torchrun.sh model=roberta data=train.csv
# NPROC sets another number of ranks, and MASTER_PORT another port.
set -euo pipefail

export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-lo}" NCCL_SOCKET_IFNAME="${NCCL_SOCKET_IFNAME:-lo}"
# A stop signal goes to the ranks, which get SAVE_SECONDS (by default 300) to save.
exec python -P -m safetrain.cli.supervise torchrun --max-restarts "${MAX_RESTARTS:-0}" \
  --nnodes 1 --nproc-per-node "${NPROC:-gpu}" \
  --master-addr 127.0.0.1 --master-port "${MASTER_PORT:-29500}" \
  -m safetrain "$@"
