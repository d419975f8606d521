apiVersion: v1
kind: Pod
metadata:
  name: web
  namespace: shop
  annotations:
    sidecar.istio.io/status: "{}"
    traffic.sidecar.istio.io/excludeOutboundPorts: |
      5432,
      6379
spec:
  containers:
    - name: app
      image: app
    - name: istio-proxy
      image: proxy
      args: [proxy, sidecar]
