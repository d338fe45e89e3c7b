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
          nodes: 3
          context_length: 128k
          cache_dir: /cache/prefixes
          cluster_wait: 1800 # the workers may still be pulling the image
        deployments: # ray_actor_options replaces ktray's own, so num_cpus is repeated
          - name: Router
            ray_actor_options:
              num_cpus: 0
              label_selector: {ktray.deployment: Router}
          - name: Engine
            ray_actor_options:
              num_cpus: 0
              label_selector: {ktray.deployment: Engine}

# KubeRay's service for Serve takes in every worker that is ready, though none of these runs a proxy.
- op: add
  path: /spec/serveService
  value:
    metadata: {name: ktray-not-for-clients}

# KubeRay makes each group's labels those of its Ray nodes. ktray reads ktray.role; the other is for the selectors above.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs
  value:
    - groupName: gpu
      labels: {ktray.deployment: Engine}
      replicas: 2
      minReplicas: 0
      maxReplicas: 64
    - groupName: experts
      labels: {ktray.role: experts}
      replicas: 1
      minReplicas: 0
      maxReplicas: 64

# Stages and the experts that fit beside them: the head's pod, with a GPU.
# Its probes come along, and KubeRay's own would wait for a proxy.
- op: copy
  from: /spec/rayClusterConfig/headGroupSpec/template
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template
- op: copy
  from: /spec/rayClusterConfig/headGroupSpec/rayStartParams
  path: /spec/rayClusterConfig/workerGroupSpecs/0/rayStartParams
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: 14, memory: 56Gi, nvidia.com/gpu: 1}
    limits: {cpu: 14, memory: 56Gi, nvidia.com/gpu: 1}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# The other experts: likewise, with no GPU.
- op: copy
  from: /spec/rayClusterConfig/headGroupSpec/template
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template
- op: copy
  from: /spec/rayClusterConfig/headGroupSpec/rayStartParams
  path: /spec/rayClusterConfig/workerGroupSpecs/1/rayStartParams
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
  value:
    requests: {cpu: 30, memory: 180Gi}
    limits: {cpu: 30, memory: 180Gi}

# The head.
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/labels
  value: {ktray.deployment: Router}
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/rayStartParams/num-cpus
  value: "0"
- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/rayStartParams/object-store-memory
  value: "500000000"
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/resources
  value:
    requests: {cpu: 4, memory: 8Gi}
    limits: {cpu: 4, memory: 8Gi}
