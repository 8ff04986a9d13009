# Give data sets or a module. With neither, the model's own train_dataloader() and its siblings are used.
train_dataset: null  # A _target_ node for a map-style or iterable data set.
val_dataset: null  # Likewise, or a mapping of names to such nodes.
test_dataset: null  # Likewise, for command=evaluate split=test.
predict_dataset: null  # A _target_ node, for command=predict.
collate_fn: null  # A dotted path or a _target_ node. null: PyTorch's default.
module: null  # A _target_ node for a LightningDataModule.
path: null  # Your file or folder, for the data sets that ship. It may change between starts and between nodes.
global_batch_size: auto  # Samples in one optimizer step, over all ranks. Exact on every layout.
per_device_batch_size: auto  # The most that one device takes at once. auto: as many as fit in memory.
microbatches_per_step: auto  # Over all ranks. A number makes dropout, BatchNorm and the like the same on any layout.
rebatch: auto  # true: cut the loader's samples into global batches. false: keep its batches whole. auto: by its kind.
eval_batch_size: auto  # Per device, for validation, test and prediction. auto: your loader's batches, or the training microbatch.
num_workers: auto  # Loader processes per rank (0: none, the rank loads), auto to measure, or {train: , val: , test: }.
shuffle: true  # A new order in each epoch. false: 0, 1, 2...
drop_last: false  # Leave out an epoch's last step if it is short.
sharded: auto  # Whether an iterable gives each rank its own samples. auto compares the ranks' first samples.
fallback:  # What this data trains with where you set nothing.
  global_batch_size: null  # Used when both batch sizes are auto.
  max_steps: null  # Used when trainer.max_steps and trainer.max_epochs are both null.
  max_epochs: 10  # Likewise.
