- op: add
  path: /spec/serveConfigV2
  value: |
    proxy_location: HeadOnly
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: ktray
        route_prefix: /
        import_path: ktray.app:build
        args:
          model: /models/DeepSeek-R1-UD-Q2_K_XL
          device: cuda
          context_length: 128k
          kv_dtype: fp8
          cache_dir: /cache/prefixes

# Equal requests and limits, in whole CPUs, make the pod Guaranteed, and the static CPU manager gives it its own cores.
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/resources
  value:
    requests: {cpu: 30, memory: 240Gi, nvidia.com/gpu: 1}
    limits: {cpu: 30, memory: 240Gi, nvidia.com/gpu: 1}

- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
