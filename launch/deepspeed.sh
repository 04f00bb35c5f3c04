#!/usr/bin/env bash
# One machine under DeepSpeed's launcher:  launch/deepspeed.sh model=roberta data=train.csv strategy=zero2
# NPROC sets the number of ranks, and is required without GPUs. MASTER_PORT sets another port.
set -euo pipefail

export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-lo}" NCCL_SOCKET_IFNAME="${NCCL_SOCKET_IFNAME:-lo}"

# The launcher would kill its ranks soon after a signal, so it gets a process group of its own and they get the signal.
set -m
deepspeed ${NPROC:+--num_gpus "$NPROC"} \
  --master_addr 127.0.0.1 --master_port "${MASTER_PORT:-29500}" \
  --module safetrain "$@" </dev/null &
launcher=$!
set +m

pass_on() {
  local node
  node=$(pgrep -P "$launcher" | head -n 1) || true
  pkill "-$1" -P "${node:-$launcher}" || kill -TERM -- "-$launcher" 2>/dev/null || true
}
for name in INT TERM USR1; do trap "pass_on $name" "$name"; done

status=0
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher" && status=0 || status=$?; done
exit "$status"
