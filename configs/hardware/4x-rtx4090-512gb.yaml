# Two sockets. Cores, memory and bandwidth are totals.
cores: 64
numa_nodes: 2
memory: 512 GiB
bandwidth: 400 GB/s
gpus:
  - name: RTX 4090
    count: 4
    memory: 24 GiB
    bandwidth: 1008 GB/s
