# Two sockets. Cores, memory and bandwidth are totals.
cores: 48
numa_nodes: 2
memory: 384 GiB
bandwidth: 200 GB/s
gpus:
  - name: RTX 3090
    count: 3
    memory: 24 GiB
    bandwidth: 936 GB/s
