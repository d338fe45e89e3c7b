# Two servers of two sockets. Cores, memory and bandwidth are totals for each.
nodes:
  - name: server
    count: 2
    cores: 64
    numa_nodes: 2
    memory: 512 GiB
    bandwidth: 400 GB/s
    gpus:
      - name: RTX 4090
        count: 2
        memory: 24 GiB
        bandwidth: 1008 GB/s
network:
  latency: 0.05 ms
  bandwidth: 25 Gbit/s
