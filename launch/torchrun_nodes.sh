#!/usr/bin/env bash
# Several machines. Run this on each, with its own NODE_RANK:
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=first-node launch/torchrun_nodes.sh model=roberta data=train.csv
# NPROC sets the ranks on each node (by default one for each GPU), and MASTER_PORT another port.
set -euo pipefail

# A stop signal goes to the ranks, which get SAVE_SECONDS (by default 300) to save.
exec python -P -m safetrain.cli.supervise torchrun --max-restarts "${MAX_RESTARTS:-0}" \
  --nnodes "${NNODES:?set NNODES to the number of machines}" \
  --node-rank "${NODE_RANK:?set NODE_RANK to the number of this machine, from 0}" \
  --nproc-per-node "${NPROC:-gpu}" \
  --master-addr "${MASTER_ADDR:?set MASTER_ADDR to the address of node 0}" --master-port "${MASTER_PORT:-29500}" \
  -m safetrain "$@"
