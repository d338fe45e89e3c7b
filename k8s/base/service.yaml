# KubeRay's own services appear only once the model has loaded. This one also answers /health during the load.
apiVersion: v1
kind: Service
metadata:
  name: ktray
spec:
  selector:
    app.kubernetes.io/instance: ktray
    ray.io/node-type: head
  ports:
    - {name: http, port: 8000, targetPort: serve}
