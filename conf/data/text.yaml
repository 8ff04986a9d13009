# Text as windows of bytes, for model=gpt.
defaults: [custom]
path: null  # Your text file, or a folder of them. null: Python's own manual.
context: ${oc.select:model.context,64}  # Bytes in one sample.
val_fraction: 0.05  # The share of the samples that is held out for validation.
test_fraction: 0.05  # The share that is held out for command=evaluate split=test.
max_held_out: 2048  # The most samples in each of those two. null: no limit.
train_dataset: &samples  # What is not held out.
  _target_: trainer_app.recipes.text.ByteWindows  # The data set.
  split: train  # train, val or test.
  path: ${data.path}  # Set it as data.path.
  context: ${data.context}  # Set it as data.context.
  val_fraction: ${data.val_fraction}  # Set it as data.val_fraction.
  test_fraction: ${data.test_fraction}  # Set it as data.test_fraction.
  max_held_out: ${data.max_held_out}  # Set it as data.max_held_out.
val_dataset: {<<: *samples, split: val}  # Scored during training.
test_dataset: {<<: *samples, split: test}  # Scored by command=evaluate split=test.
predict_dataset: {<<: *samples, split: val}  # What command=predict runs over.
fallback:  # What this data trains with where you set nothing.
  global_batch_size: 64  # Used when both batch sizes are auto.
  max_steps: 200  # Used when trainer.max_steps and trainer.max_epochs are both null.
  max_epochs: null  # Likewise.
