# Mounts your claim ktray-models at /models. It is not made here, so that `kubectl delete -k` leaves it alone.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService, name: ktray}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/-
        value:
          name: models
          persistentVolumeClaim: {claimName: ktray-models, readOnly: true}
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/volumeMounts/-
        value: {name: models, mountPath: /models, readOnly: true}
