# serve deploy configs/two-models.yaml
# Two models on one endpoint, chosen by a request's `model`: one copy of the first, and two or three of the second.
# configs/hardware/2-nodes-2x-rtx4090-512gb.yaml describes a cluster that it fits, for `ktray plan --hardware`.
http_options:
  host: 127.0.0.1 # without this, Serve listens on every interface
  port: 8000

applications:
  - name: ktray
    route_prefix: /
    import_path: ktray.app:build
    args:
      # For every replica. Up to four run at once, so each has half of a node.
      device: cuda
      stages: 1
      expert_threads: 30
      cache_ram: 16GiB
      context_length: 32k
      models:
        - model: unsloth/DeepSeek-R1-GGUF:UD-Q2_K_XL
          model_name: deepseek-r1
        - model: unsloth/Qwen3-235B-A22B-GGUF:Q4_K_M
          model_name: qwen3-235b
          replicas: 2
          max_replicas: 3
