# Token shards as windows, for model=gpt or model=causal_lm. To make shards: python -m trainer_app.recipes.tokens --help
defaults: [custom]
path: null  # A .bin or .npy file, a folder of them, or a mixture: {NAME: {path: PATH, weight: 1}, ...}.
dtype: null  # The type of the ids in a .bin file, such as uint32. null: uint16, unless they look wider.
context: ${oc.select:model.context,512}  # Tokens in one sample.
val_fraction: 0.02  # The share of each source's samples that is held out for validation.
test_fraction: 0.02  # The share that is held out for command=evaluate split=test.
max_held_out: 1024  # The most samples of a source in each of those two. null: no limit.
train_dataset: &samples  # What is not held out, with the sources mixed by their weights.
  _target_: trainer_app.recipes.tokens.TokenWindows  # The data set.
  split: train  # train, val, test, or all.
  path: ${data.path}  # Set it as data.path.
  dtype: ${data.dtype}  # Set it as data.dtype.
  context: ${data.context}  # Set it as data.context.
  vocab_size: ${oc.select:model.vocab_size,${oc.select:model.pretrained,null}}  # Every id must be below it.
  val_fraction: ${data.val_fraction}  # Set it as data.val_fraction.
  test_fraction: ${data.test_fraction}  # Set it as data.test_fraction.
  max_held_out: ${data.max_held_out}  # Set it as data.max_held_out.
  shuffle: ${data.shuffle}  # Set it as data.shuffle.
  seed: ${seed}  # Set it as seed.
val_dataset: {<<: *samples, _target_: trainer_app.recipes.tokens.by_source, split: val}  # Scored during training.
test_dataset: {<<: *samples, _target_: trainer_app.recipes.tokens.by_source, split: test}  # Scored by command=evaluate split=test.
predict_dataset: {<<: *samples, split: val}  # What command=predict runs over.
fallback:  # What this data trains with where you set nothing.
  global_batch_size: 64  # Used when both batch sizes are auto.
  max_steps: 200  # Used when trainer.max_steps and trainer.max_epochs are both null.
  max_epochs: null  # Likewise.
