#!/usr/bin/env bash
# 2 servers × 4 GPUs through Open MPI: one process on each, which starts its ranks.
# Run it on one of them:
#   HOSTS=server1,server2 scripts/examples/two_servers_mpi.sh [OVERRIDES]
hosts=${HOSTS:?name the servers, as HOSTS=server1,server2}
exec mpirun --host "$hosts" --map-by ppr:1:node --bind-to none \
  ${PYTHONPATH:+-x PYTHONPATH} "$(python -c 'import sys; print(sys.executable)')" -m trainer_app \
  trainer=gpu trainer.devices=4 data.global_batch_size=512 "$@"
