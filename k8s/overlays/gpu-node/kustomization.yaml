# DeepSeek-R1 at 128K in one pod, with a 24 GB GPU and the experts in its memory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/models
images:
  - {name: ktray, newTag: cuda}
patches:
  - target: {kind: RayService, name: ktray}
    path: ray-service.yaml
