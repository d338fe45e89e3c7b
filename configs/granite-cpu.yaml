# serve deploy configs/granite-cpu.yaml
# docs/deployment.md says how to start Ray for it, and docs/options.md lists the args.
http_options:
  host: 127.0.0.1 # without this, Serve listens on every interface
  port: 8000

applications:
  - name: ktray
    route_prefix: /
    import_path: ktray.app:build
    args:
      model: ibm-granite/granite-3.1-1b-a400m-instruct
      device: cpu
      context_length: 8192
