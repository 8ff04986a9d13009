"""How a job is submitted to Slurm through submitit, followed and requeued."""
