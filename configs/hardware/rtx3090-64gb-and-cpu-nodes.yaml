# A desktop with a GPU, and two nodes without one for the experts that it cannot hold.
nodes:
  - name: gpu
    cores: 16
    memory: 64 GiB
    bandwidth: 80 GB/s
    gpus:
      - name: RTX 3090
        memory: 24 GiB
        bandwidth: 936 GB/s
  - name: cpu
    count: 2
    role: experts # optional; any, stages or experts
    cores: 32
    memory: 128 GiB
    bandwidth: 120 GB/s
network:
  latency: 0.1 ms
  bandwidth: 10 Gbit/s
