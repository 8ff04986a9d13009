# Labelled images, for model=resnet or model=supervised.
defaults: [custom]
path: null  # A folder with one folder of images per class. null: scikit-learn's digits.
image_size: null  # Side of the square to which images are scaled and cropped. null: 32, or 8 for the digits.
augment: true  # Turn, zoom and shift the training images a little, at random.
flip: false  # Let augment also mirror them: good for photographs, wrong for writing.
val_fraction: 0.15  # The share of the samples that is held out for validation.
test_fraction: 0.1  # The share that is held out for command=evaluate split=test.
max_held_out: 10000  # The most samples in each of those two. null: no limit.
train_dataset: &samples  # What is not held out.
  _target_: trainer_app.recipes.images.LabelledImages  # The data set.
  split: train  # train, val or test.
  path: ${data.path}  # Set it as data.path.
  image_size: ${data.image_size}  # Set it as data.image_size.
  augment: ${data.augment}  # Set it as data.augment.
  flip: ${data.flip}  # Set it as data.flip.
  val_fraction: ${data.val_fraction}  # Set it as data.val_fraction.
  test_fraction: ${data.test_fraction}  # Set it as data.test_fraction.
  max_held_out: ${data.max_held_out}  # Set it as data.max_held_out.
val_dataset: {<<: *samples, split: val}  # Scored during training.
test_dataset: {<<: *samples, split: test}  # Scored by command=evaluate split=test.
predict_dataset: {<<: *samples, split: val}  # What command=predict runs over.
fallback:  # What this data trains with where you set nothing.
  global_batch_size: 64  # Used when both batch sizes are auto.
  max_steps: null  # Used when trainer.max_steps and trainer.max_epochs are both null.
  max_epochs: 15  # Likewise.
