#!/usr/bin/env bash
# One job on several hosts. Run this on each, with the same arguments:
#   HOSTS=2 FIRST=node1 examples/torchrun.sh recipes/ul2.toml --data /shared/books --out /shared/runs/ul2 --shard
# PROCS is the number of processes on each host; by default one for each GPU.
exec torchrun --nnodes "$HOSTS" --nproc-per-node "${PROCS:-gpu}" --max-restarts 20 \
  --rdzv-backend c10d --rdzv-endpoint "$FIRST:29400" --rdzv-id treadle \
  -m treadle train "$@"
