apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenmill
spec:
  progressDeadlineSeconds: 6600
  strategy: # a new pod could not start beside the old one without a spare accelerator
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app: tokenmill }
  template:
    spec:
      nodeSelector: { node.kubernetes.io/instance-type: inf2.8xlarge }
      tolerations: [{ key: aws.amazon.com/neuron, operator: Exists }]
      containers:
        - name: tokenmill
          image: tokenmill:neuron
          resources:
            requests: { cpu: "16", memory: 96Gi } # the compiler needs most of this
            limits: { cpu: "16", memory: 96Gi, aws.amazon.com/neuron: "1" }
          startupProbe: # 90 minutes, for a download and a compile
            failureThreshold: 1080
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokenmill
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: tokenmill }
  maxReplicas: 8
  metrics: # a replica has 4 cache lines, and further requests only wait
    - type: Pods
      pods:
        metric: { name: tokenmill_active_requests }
        target: { type: AverageValue, averageValue: "3" }
