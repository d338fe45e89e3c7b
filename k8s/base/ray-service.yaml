apiVersion: ray.io/v1
kind: RayService
metadata:
  name: ktray
spec:
  # The default starts a second cluster beside the first, which takes twice the GPUs. See docs/kubernetes.md#upgrades.
  upgradeStrategy:
    type: None
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token # KubeRay makes the token, and gives it to every pod
    headGroupSpec:
      rayStartParams:
        node-ip-address: $POD_IP # or Ray looks for a route to a public DNS server
        object-store-memory: "8000000000" # the default is 30% of the memory that the experts need
      template:
        metadata:
          labels:
            app.kubernetes.io/instance: ktray # KubeRay's services select on app.kubernetes.io/name, so leave that
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          # KubeRay replaces the image's entry point, and so its init. With this, the pause container reaps orphans.
          shareProcessNamespace: true
          terminationGracePeriodSeconds: 160 # above Ray's drain, below
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: ktray
              env:
                - name: KTRAY_API_KEY
                  valueFrom:
                    secretKeyRef: {name: ktray, key: api-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: ktray, key: hf-token, optional: true}
                - name: POD_IP
                  valueFrom:
                    fieldRef: {fieldPath: status.podIP}
                # After SIGTERM, Ray waits this long for its node's replicas. Keep it above drain_timeout.
                - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
                  value: "140"
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: agent, containerPort: 52365}
              # These ask Ray and never the model, so a load may take any time. Nor could they ask it: KubeRay deploys
              # the model only to a head that is ready.
              startupProbe:
                httpGet: {path: /api/healthz, port: agent}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 120
              readinessProbe:
                httpGet: {path: /api/healthz, port: agent}
                periodSeconds: 10
                timeoutSeconds: 10
                failureThreshold: 6
              livenessProbe: # patient, since a restart costs a load
                httpGet: {path: /api/healthz, port: agent}
                periodSeconds: 20
                timeoutSeconds: 10
                failureThreshold: 30
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: cache, mountPath: /cache}
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: cache
              persistentVolumeClaim: {claimName: ktray-cache}
            - name: shared-memory # Ray's object store; what is used counts towards the pod's memory
              emptyDir: {medium: Memory}
            - name: tmp # Ray's sockets and logs
              emptyDir: {}
