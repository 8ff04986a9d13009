"""How one command starts all agents of a job: on this machine, or through ssh or srun."""
