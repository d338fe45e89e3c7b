# Downloads, compiled GPU kernels and the prefix cache.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ktray-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
