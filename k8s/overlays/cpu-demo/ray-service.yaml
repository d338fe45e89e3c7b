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
          model: ibm-granite/granite-3.1-1b-a400m-instruct
          device: cpu
          context_length: 8192
          kv_tokens: 16384

- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/resources
  value:
    requests: {cpu: 2, memory: 10Gi}
    limits: {cpu: 2, memory: 10Gi}

- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/rayStartParams/object-store-memory
  value: "500000000"
