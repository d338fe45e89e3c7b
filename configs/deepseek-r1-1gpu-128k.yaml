# serve deploy configs/deepseek-r1-1gpu-128k.yaml
# DeepSeek-R1 with a context of 128K on one 24 GB GPU. Its experts take 221 GiB of RAM.
# configs/hardware/rtx3090-256gb.yaml describes a machine that it fits, for `ktray plan --hardware`.
http_options:
  host: 127.0.0.1 # without this, Serve listens on every interface
  port: 8000

applications:
  - name: ktray
    route_prefix: /
    import_path: ktray.app:build
    args:
      model: unsloth/DeepSeek-R1-GGUF:UD-Q2_K_XL
      device: cuda # so that a missing GPU is an error
      stages: 1
      context_length: 128k
