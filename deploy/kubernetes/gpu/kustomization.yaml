# kubectl apply -k deploy/kubernetes/gpu
resources: [../cpu]
patches: [{ path: patch.yaml }]
