defaults: [auto]
kind: slurm  # Submit the job. Nodes, tasks and GPUs follow from trainer.
partition: null  # null: the cluster's default.
time: "01:00:00"  # Time limit, as HH:MM:SS or D-HH:MM:SS. The job saves and requeues before it.
mem: null  # Memory per node, such as 64G. null: the cluster's default.
exclude: []  # Nodes to avoid.
account: null  # The account to charge.
constraint: null  # Node features to ask for.
qos: null  # Quality of service.
gpu_type: null  # Such as a100. null: any.
cpus_per_device: auto  # auto: one for the rank and one for each loader worker, or 4 where workers are auto.
setup: []  # Shell lines that run before the job, such as "module load cuda".
sbatch: {}  # Any other sbatch option, as +launcher.sbatch.mail-type=END; true gives a bare flag.
wait: true  # Follow the log and exit with the job's status. false: exit after submitting.
