# kubectl apply -k deploy/kubernetes/inf2
resources: [../cpu]
patches: [{ path: patch.yaml }]
