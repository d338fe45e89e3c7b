# Granite 3.1 1B-A400M, downloaded at the first start, in one pod with no GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/hub-access
images:
  - {name: ktray, newTag: cpu}
patches:
  - target: {kind: RayService, name: ktray}
    path: ray-service.yaml
  - target: {kind: PersistentVolumeClaim, name: ktray-cache}
    patch: |
      - {op: replace, path: /spec/resources/requests/storage, value: 10Gi}
