# serve deploy configs/deepseek-r1-3gpu.yaml
# DeepSeek-R1 on three 24 GB GPUs, with room for two full contexts and a cache of experts.
# configs/hardware/3x-rtx3090-384gb.yaml describes a machine that it fits, for `ktray plan --hardware`.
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
      stages: 3
      context_length: 128k
      kv_tokens: 256k
