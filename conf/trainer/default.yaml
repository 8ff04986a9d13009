# Whatever counts batches in Lightning counts optimizer steps here. Add another Trainer argument with +trainer.NAME=VALUE.
devices: null  # Per node: a count, a list of GPU indices, or auto or -1 for all. null: from the launcher, else 1.
num_nodes: null  # Machines. null: from the launcher, else 1.
accelerator: auto  # auto (CUDA if there is a GPU, else the CPU), cpu, gpu or cuda. mps and xpu are untested.
strategy: auto  # auto or ddp: each device holds the whole model. fsdp: each holds a shard of it.
shard_within: job  # With fsdp: job shards over all devices, and node within each node.
shard_units: auto  # With fsdp: the modules that are gathered one at a time, by name, glob or class. auto: the repeated blocks.
precision: 32-true  # 32-true, bf16-mixed, 16-mixed, 64-true, bf16-true or 16-true.
accumulate_grad_batches: auto  # Microbatches per step on each rank. Leave it at auto: it does not change the run.
max_steps: null  # Length in steps. With max_epochs also null, the length is data.fallback's.
max_epochs: null  # Length in epochs. With both set, the run ends at the earlier.
max_time: null  # Stop with a checkpoint after this much training in one start: DD:HH:MM:SS, or {hours: 12}.
gradient_clip_val: null  # Clip the norm of the whole step's gradient to this.
val_check_interval: null  # Validate every so many steps, or this fraction of an epoch. null: after each epoch.
log_every_n_steps: 10  # Steps between rows of metrics.csv.
enable_progress_bar: true  # Show a progress bar, or plain lines where the output is not a terminal.
sync_batchnorm: false  # Share BatchNorm statistics between ranks. GPUs only.
deterministic: false  # Use deterministic kernels, which bit-for-bit resume needs on GPUs.
find_unused_parameters: false  # Let DDP accept parameters that some steps do not use.
check_replicas: true  # Compare the ranks' weights after the first steps and before each save, and end if they differ.
bucket_cap_mb: 25  # Size of the buckets in which DDP all-reduces gradients.
compress_gradients: false  # All-reduce gradients as bf16: half the traffic, for slow networks, with rounding to match.
compile: false  # torch.compile the training step: true, or a mode such as max-autotune.
tf32: false  # Let float32 matrix products use TF32 on GPUs: faster, with 10 bits of mantissa.
hang_timeout: 600  # Seconds without progress after which the job ends and names the stuck rank. null: wait.
