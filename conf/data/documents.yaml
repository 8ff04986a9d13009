# Documents and conversations as tokens of a pretrained tokenizer, for model=causal_lm.
defaults: [custom]
path: null  # Your text, JSON Lines, JSON, CSV, TSV or Parquet file, or a folder of them. null: Python's own manual.
tokenizer: ${oc.select:model.pretrained,distilbert/distilgpt2}  # Its name on the hub, or its folder.
text_field: text  # The column that holds a document. Without it, messages, or prompt and completion, are a conversation.
passage_bytes: 512  # Documents are cut into samples of at most this many bytes.
max_tokens: null  # Conversations are cut off after this many tokens. null: the model's context.
collate_fn: trainer_app.recipes.documents.pad  # Pads a batch to its longest sample.
val_fraction: 0.02  # The share of the samples that is held out for validation.
test_fraction: 0.02  # The share that is held out for command=evaluate split=test.
max_held_out: 1024  # The most samples in each of those two. null: no limit.
train_dataset: &samples  # What is not held out.
  _target_: trainer_app.recipes.documents.TokenizedPassages  # The data set.
  split: train  # train, val or test.
  path: ${data.path}  # Set it as data.path.
  tokenizer: ${data.tokenizer}  # Set it as data.tokenizer.
  text_field: ${data.text_field}  # Set it as data.text_field.
  passage_bytes: ${data.passage_bytes}  # Set it as data.passage_bytes.
  max_tokens: ${data.max_tokens}  # Set it as data.max_tokens.
  chat_template: ${oc.select:model.chat_template,null}  # Set it as model.chat_template.
  val_fraction: ${data.val_fraction}  # Set it as data.val_fraction.
  test_fraction: ${data.test_fraction}  # Set it as data.test_fraction.
  max_held_out: ${data.max_held_out}  # Set it as data.max_held_out.
val_dataset: {<<: *samples, split: val}  # Scored during training.
test_dataset: {<<: *samples, split: test}  # Scored by command=evaluate split=test.
predict_dataset: {<<: *samples, split: val}  # What command=predict runs over.
fallback:  # What this data trains with where you set nothing.
  global_batch_size: 8  # Used when both batch sizes are auto.
  max_steps: 10  # Used when trainer.max_steps and trainer.max_epochs are both null.
  max_epochs: null  # Likewise.
