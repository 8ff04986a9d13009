defaults: [auto]
kind: ssh  # Start every node from this machine, through the system's ssh.
hosts: []  # One ssh destination per node. The first is node 0.
