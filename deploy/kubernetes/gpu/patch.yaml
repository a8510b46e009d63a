apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenmill
spec:
  strategy: # a new pod could not start beside the old one without a spare accelerator
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app: tokenmill }
  template:
    spec:
      tolerations: [{ key: nvidia.com/gpu, operator: Exists }]
      containers:
        - name: tokenmill
          image: tokenmill:cuda
          resources:
            requests: { cpu: "3", memory: 12Gi }
            limits: { cpu: "3", memory: 12Gi, nvidia.com/gpu: "1" }
