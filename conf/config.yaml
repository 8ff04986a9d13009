defaults:
  - _self_
  - trainer: default
  - data: text
  - model: gpt
  - launcher: auto
  - logger: csv
  - callbacks: none
  - experiment: null
  - debug: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

command: train  # train, plan, evaluate, predict, export, import, verify, doctor or report
name: ${hydra:runtime.choices.model}  # The run's name, for its folder, its job and its logger. May interpolate other keys.
seed: 0  # Seeds the weights, the sample order and all randomness. 0 is a seed.
run_dir: null  # The run's folder; the same command continues it. null: a new one under outputs/. With -m: the folder above the jobs'.
config_from: null  # Start from the config of the run in this folder. What you type goes on top.
ckpt_path: null  # The checkpoint to continue from, evaluate, predict with or export: a file, best or last. null: the last one in run_dir.
init_from: null  # Take only the weights from this file, and start at step 0.
trust_checkpoint: false  # true lets ckpt_path and init_from unpickle any object, which can run code.
freeze: []  # Module names or globs whose parameters are not trained.
objective: null  # The metric that a job returns to a sweeper. null: val/loss, if it is logged.
split: val  # What command=evaluate scores: val or test.
test: false  # After training, score the test split on the best checkpoint, or on the last without checkpoint.monitor.
imports: []  # Modules to import before the config is resolved, for their resolvers and variables.
source: null  # What command=import reads: a LightningCLI file, or a Hydra project's primary config.
format: text  # text, or json for command=plan and command=report.

checkpoint:
  every_n_steps: null  # Save after every so many steps.
  every_n_minutes: 15  # Save when so many minutes have passed since the last save. null: never by the clock.
  keep: 2  # How many of the newest checkpoints to keep. The older ones stand in for a damaged newest.
  monitor: null  # The metric that decides which checkpoint is best.ckpt, such as val/loss. null: no best.ckpt.
  mode: min  # Whether the best value of the monitored metric is its min or its max.

hydra:
  # Hydra makes no folder: the application makes the run's folder, once the config has passed its checks.
  run: {dir: .}
  sweep: {dir: ., subdir: .}
  output_subdir: null
  searchpath: [pkg://trainer_app.config.more_options]
  callbacks:
    # With -m, this puts the application's sweeper and launcher in the place of Hydra's.
    sweep: {_target_: trainer_app.commands.sweep.Adopt}
  help:
    app_name: trainer_app
    template: |
      Say what to train and at what global batch. It is the same run on any devices × nodes × accumulation.

        python -m trainer_app trainer.devices=4 trainer.num_nodes=2 data.global_batch_size=512
        python -m trainer_app command=plan ...        show what the config decides, and run nothing
        python -m trainer_app -m model.lr=1e-3,3e-3   sweep

      == What people ask ==
      trainer.devices                  Per node, not in all. Ranks = devices × num_nodes.
      data.global_batch_size           Samples in one optimizer step, over all ranks. Never rounded.
      data.per_device_batch_size       The most that one device takes at once. auto: as many as fit in memory.
      trainer.accumulate_grad_batches  Leave it at auto: it follows from the two above, and does not change the run.
      data.num_workers                 Loader processes per rank. 0 loads in the rank's own process. auto measures.
      run_dir                          Give it, and the same command continues the run.

      == Groups (group=option) ==
      $APP_CONFIG_GROUPS
      == Keys (key=value; +key=value adds one) ==
      $CONFIG
      Hydra's own flags: --hydra-help
