{{- $v := include "cni-agent.settings" . | fromJson }}
{{- if $v.namespaceObjects }}

{{- if $v.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "cni-agent.metadata" (list $ $v "istio-cni" .Release.Namespace $v.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      k8s-app: istio-cni-node
  podMetricsEndpoints:
    - port: {{ if $v.monitoringPort }}metrics{{ else }}health{{ end }}
      interval: {{ quote $v.podMonitor.interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}

{{- if $v.prometheusRule.enabled }}
{{- $alerts := .Files.Get "files/alerts.yaml" | replace "NAMESPACE" .Release.Namespace | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "cni-agent.metadata" (list $ $v "istio-cni" .Release.Namespace $v.prometheusRule.labels) }}
spec:
  groups:
    - name: cni-agent
      rules: {{- concat $alerts.always ($v.ambient.enabled | ternary $alerts.ambient list) | toYaml | nindent 8 }}
{{- end }}
{{- end }}
