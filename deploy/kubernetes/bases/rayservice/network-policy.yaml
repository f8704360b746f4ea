# Whoever reaches one of Ray's own ports can run code in the cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: samedraw-ray
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: samedraw
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 9000}]
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: samedraw
              ray.io/is-ray-node: "yes"
    - from:  # the operator, in this namespace or in one of its usual two, deploys through the dashboard
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: [ray-system, kuberay-system]}
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports: [{port: 8265}]
