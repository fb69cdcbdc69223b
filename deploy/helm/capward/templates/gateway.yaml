{{- $it := dict "root" . "name" "gateway" -}}
apiVersion: v1
kind: Service
metadata: {{- include "capward.metadata" $it | nindent 2 }}
spec:
  type: {{ .Values.gateway.serviceType }}
  selector: {{- include "capward.selector" $it | nindent 4 }}
  ports:
    - {name: http, port: 8081, targetPort: http}
    - {name: grpc, port: 9080, targetPort: grpc}
