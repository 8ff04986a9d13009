kind: wandb  # One W&B run per run, across ranks and restarts.
chosen: {wandb: true}  # Set by the group, so that logger=[wandb,tensorboard] gives both.
project: trainer_app  # The W&B project.
entity: null  # The W&B team. null: your default.
mode: null  # online, offline or disabled. null: WANDB_MODE, else online if there is a key and offline if not.
tags: []  # W&B tags.
