# Two desktops. Each entry of `nodes` has the keys of a single machine.
nodes:
  - name: gpu # numbered, as gpu-0 and gpu-1
    count: 2
    cores: 16
    memory: 128 GiB
    bandwidth: 80 GB/s
    gpus:
      - name: RTX 3090
        memory: 24 GiB
        bandwidth: 936 GB/s
network: # optional
  latency: 0.1 ms # of a round trip
  bandwidth: 10 Gbit/s
