# Has the Prometheus Operator scrape ktray. No overlay includes it, since it needs that operator's CRDs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - pod-monitor.yaml
