# serve deploy configs/qwen3-235b-4gpu.yaml
# Qwen3-235B-A22B on four 24 GB GPUs, with room for four full contexts and a cache of experts.
# configs/hardware/4x-rtx4090-512gb.yaml describes a machine that it fits, for `ktray plan --hardware`.
http_options:
  host: 127.0.0.1 # without this, Serve listens on every interface
  port: 8000

applications:
  - name: ktray
    route_prefix: /
    import_path: ktray.app:build
    args:
      model: unsloth/Qwen3-235B-A22B-GGUF:Q4_K_M
      device: cuda # so that a missing GPU is an error
      stages: 4
      context_length: 32k
      kv_tokens: 128k
