{{- $it := dict "root" . "name" "payloads" -}}
apiVersion: v1
kind: Service
metadata: {{- include "capward.metadata" $it | nindent 2 }}
spec:
  type: {{ (.Values.payloads).serviceType | default "ClusterIP" }}
  selector: {{- include "capward.selector" $it | nindent 4 }}
  ports:
    - {name: payloads, port: 6380, targetPort: payloads}
