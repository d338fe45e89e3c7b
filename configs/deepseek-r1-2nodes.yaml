# serve deploy configs/deepseek-r1-2nodes.yaml
# DeepSeek-R1 on two nodes, each with a GPU and the experts of its own layers.
# configs/hardware/2-nodes-rtx3090-128gb.yaml describes a cluster that it fits, for `ktray plan --hardware`.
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
      nodes: 2
      context_length: 64k
