apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ktray
spec:
  selector: # the head alone: it reports for every replica, and a second target would count them twice
    matchLabels:
      app.kubernetes.io/instance: ktray
      ray.io/node-type: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
      authorization:
        type: Bearer
        credentials: {name: ktray, key: api-key}
