#!/usr/bin/env bash
# One machine under DeepSpeed's launcher:  launch/deepspeed.sh model=roberta data=train.csv strategy=zero2
# NPROC sets the number of ranks, and is required without GPUs. MASTER_PORT sets another port.
set -euo pipefail

export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-lo}" NCCL_SOCKET_IFNAME="${NCCL_SOCKET_IFNAME:-lo}"
# With --num_gpus the launcher would ignore CUDA_VISIBLE_DEVICES, and take the machine's first GPUs.
if [ -n "${NPROC:-}" ] && [ -n "${CUDA_VISIBLE_DEVICES:-}" ]; then
  CUDA_VISIBLE_DEVICES=$(cut -d, -f "1-$NPROC" <<<"$CUDA_VISIBLE_DEVICES")
  unset NPROC
fi
# A stop signal goes to the ranks, which get SAVE_SECONDS (by default 300) to save.
exec python -P -m safetrain.cli.supervise deepspeed ${NPROC:+--num_gpus "$NPROC"} \
  --master_addr 127.0.0.1 --master_port "${MASTER_PORT:-29500}" \
  --module safetrain "$@"
