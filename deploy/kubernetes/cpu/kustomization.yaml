# kubectl apply -k deploy/kubernetes/cpu
resources: [tokenmill.yaml]
