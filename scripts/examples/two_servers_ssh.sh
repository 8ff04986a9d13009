#!/usr/bin/env bash
# 2 servers × 4 GPUs, with no scheduler. Run it on any machine that can ssh to both:
#   HOSTS=server1,server2 scripts/examples/two_servers_ssh.sh [OVERRIDES]
hosts=${HOSTS:?name the servers, as HOSTS=server1,server2}
exec python -m trainer_app launcher=ssh "launcher.hosts=[$hosts]" \
  trainer=gpu trainer.devices=4 data.global_batch_size=512 "$@"
