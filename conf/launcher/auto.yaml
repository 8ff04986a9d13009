kind: auto  # Set by the group: choose it with launcher=auto, local, ssh or slurm.
node_rank: null  # This node's number from 0, when you start each node by hand. NODE_RANK works too.
master_addr: null  # Node 0's address. MASTER_ADDR works too. null: from the launcher.
master_port: null  # The port on node 0. MASTER_PORT works too. null: chosen for you, or 29500 by hand.
timeout: 300  # Seconds to wait for all nodes.
interface: null  # The network interface for Gloo and NCCL. null: the one that reaches node 0.
env: {}  # Variables for every rank, stored with the config. +launcher.env.NAME=null forwards one without storing it.
max_restarts: 0  # How often to restart all ranks from the last checkpoint after a crash or a hang.
min_nodes: null  # After losing nodes, training goes on while this many are left. null: it ends.
grace: 120  # Seconds to save in: before a Slurm time limit (at most a third of it), and after an ssh or srun connection breaks.
