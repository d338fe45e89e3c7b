# KTRAY_API_KEY=... docker compose -f k8s/compose.yaml up --build cuda    (or cpu)
# docs/kubernetes.md lists the variables.
name: ktray

x-server: &server
  command: >-
    serve ${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}
    --host 0.0.0.0 --cache-dir /cache/prefixes ${ARGS:-}
  environment:
    KTRAY_API_KEY: ${KTRAY_API_KEY:?set it to the key that clients must send}
    HF_TOKEN:
  ports:
    - ${LISTEN:-127.0.0.1:8000}:8000
  volumes:
    - ${MODELS:-models}:/models:ro
    - cache:/cache
  shm_size: 16gb # holds Ray's object store; only what is used takes memory
  ulimits:
    memlock: -1
    nofile: 65536
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test: [CMD, wget, --quiet, --output-document=/dev/null, "http://127.0.0.1:8000/health"]
    start_period: 60m # ends when the model has loaded
    interval: 10s
    timeout: 5s
    retries: 6
  stop_grace_period: 150s # above --drain-timeout
  restart: unless-stopped
  pull_policy: build # no image is published

services:
  cpu:
    <<: *server
    profiles: [cpu]
    image: ktray:cpu
    build: {context: .., dockerfile: k8s/Dockerfile, target: cpu}

  cuda:
    <<: *server
    profiles: [cuda]
    image: ktray:cuda
    build: {context: .., dockerfile: k8s/Dockerfile, target: cuda}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  cache:
  models: # stays empty; it stands in when MODELS names no folder
