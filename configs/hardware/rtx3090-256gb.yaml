# ktray plan MODEL --hardware configs/hardware/rtx3090-256gb.yaml
cores: 32 # physical
memory: 256 GiB
bandwidth: 120 GB/s # optional; what `ktray doctor` measures
gpus:
  - name: RTX 3090
    memory: 24 GiB
    bandwidth: 936 GB/s # optional
