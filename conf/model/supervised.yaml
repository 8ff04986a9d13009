# Any nn.Module, trained on (input, target) samples. Add a part's arguments with +model.PART.NAME=VALUE.
_target_: trainer_app.recipes.supervised.Supervised  # The LightningModule around your parts.
net:  # What is trained.
  _target_: ???  # Dotted path of your nn.Module.
loss:  # Called as loss(output, target), for the mean over the batch.
  _target_: torch.nn.CrossEntropyLoss  # A class, or a function with +model.loss._partial_=true.
optimizer:  # It is given lr and weight_decay, if it takes them.
  _target_: torch.optim.AdamW  # Any torch.optim.Optimizer.
  _partial_: true  # Built once the parameters are known.
scheduler:  # It is given warmup_steps, and the run's length as total_steps or T_max, if it takes them. null: none.
  _target_: trainer_app.recipes.optimization.WarmupCosine  # Any torch learning rate scheduler.
  _partial_: true  # Built once the optimizer is.
lr: 1e-3  # The peak learning rate.
weight_decay: 0.01  # For every parameter.
warmup_steps: null  # Steps over which the learning rate rises. null: 10% of the run.
scheduler_interval: step  # Advance the scheduler after each step or epoch. ReduceLROnPlateau: always epoch.
monitor: val/loss  # The metric that ReduceLROnPlateau watches.
input_keys: null  # For dict samples: the keys to pass to the net, in order. null: all but the target, by name.
target_key: target  # For dict samples: the key of the target.
