apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenmill
spec:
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
