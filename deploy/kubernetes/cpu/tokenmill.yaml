apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenmill
spec:
  progressDeadlineSeconds: 1800 # the start-up probe's time, and the image's download
  selector:
    matchLabels: { app: tokenmill }
  template:
    metadata:
      labels: { app: tokenmill }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8080" }
    spec:
      terminationGracePeriodSeconds: 40 # the pause below, then 25 to drain
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: tokenmill
          image: tokenmill:cpu
          ports: [{ name: http, containerPort: 8080 }]
          env: [{ name: JSON_OUTPUT, value: "true" }]
          envFrom: [{ secretRef: { name: tokenmill } }] # API_KEY, HF_TOKEN, DATABASE_URL
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { cpu: "2", memory: 4Gi } # THREADS and the KV pool follow these
          startupProbe: # 20 minutes, for a first download
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
          livenessProbe:
            httpGet: { path: /live, port: http }
            timeoutSeconds: 5
          lifecycle:
            preStop: # until the Service has stopped sending new requests
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /data, subPath: models }
            - { name: cache, mountPath: /cache, subPath: kernels }
      volumes:
        - name: cache
          persistentVolumeClaim: { claimName: tokenmill-cache }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tokenmill-cache
spec:
  # fsGroup seldom applies to a shared volume, so its class must let user 1000 write.
  accessModes: [ReadWriteMany] # replicas share downloads and compiled graphs
  resources:
    requests: { storage: 100Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: tokenmill
spec:
  selector: { app: tokenmill }
  ports: [{ name: http, port: 80, targetPort: http }]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokenmill
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: tokenmill }
  minReplicas: 1
  maxReplicas: 8
  metrics: # through prometheus-adapter; one request keeps a CPU as busy as sixteen do
    - type: Pods
      pods:
        metric: { name: tokenmill_active_requests }
        target: { type: AverageValue, averageValue: "16" }
