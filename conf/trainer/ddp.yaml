defaults: [default]
strategy: ddp  # One process per device.
devices: auto  # Every GPU of each node.
