command: train
name: custom
seed: 0
run_dir: run
config_from: null
ckpt_path: null
init_from: null
trust_checkpoint: false
freeze: []
objective: null
split: val
test: false
imports: []
source: null
format: text
checkpoint:
  every_n_steps: null
  every_n_minutes: 15
  keep: 2
  monitor: val/loss
  mode: min
trainer:
  devices: 2
  num_nodes: null
  accelerator: auto
  strategy: fsdp
  shard_within: job
  shard_units: auto
  precision: 64-true
  accumulate_grad_batches: auto
  max_steps: null
  max_epochs: 6
  max_time: null
  gradient_clip_val: null
  val_check_interval: 2
  log_every_n_steps: 1
  enable_progress_bar: true
  sync_batchnorm: false
  deterministic: false
  find_unused_parameters: false
  check_replicas: true
  bucket_cap_mb: 25
  compress_gradients: false
  compile: false
  tf32: false
  hang_timeout: 600
  reload_dataloaders_every_n_epochs: 2
data:
  train_dataset: null
  val_dataset: null
  test_dataset: null
  predict_dataset: null
  collate_fn: null
  module:
    _target_: stored_everything.Data
  path: null
  global_batch_size: 11
  per_device_batch_size: 3
  microbatches_per_step: auto
  rebatch: auto
  eval_batch_size: auto
  num_workers: 0
  shuffle: true
  drop_last: false
  sharded: auto
  fallback:
    global_batch_size: null
    max_steps: null
    max_epochs: 10
model:
  _target_: stored_everything.Net
launcher:
  kind: auto
  node_rank: null
  master_addr: null
  master_port: null
  timeout: 300
  interface: null
  env: {}
  max_restarts: 0
  min_nodes: null
  grace: 120
logger:
  kind: csv
callbacks: {}
