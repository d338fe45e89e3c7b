apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ktray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: ktray}
  policyTypes: [Ingress, Egress]
  ingress:
    # Ray's nodes use many ports between them.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: ktray}
    # Clients and Prometheus: this namespace, and those that are labelled for it.
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {ktray.client: "true"}
      ports:
        - port: 8000
    # The operator deploys through the dashboard, and checks the proxy.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
        - port: 8000
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: ktray}
    # To any address, since a node-local DNS cache is no pod.
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
