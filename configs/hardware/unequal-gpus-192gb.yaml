# A desktop with two different cards. The larger gets more layers.
cores: 16
memory: 192 GiB
bandwidth: 60 GB/s
gpus:
  - name: RTX 4090
    memory: 24 GiB
    bandwidth: 1008 GB/s
  - name: RTX 3060
    memory: 12 GiB
    bandwidth: 360 GB/s
