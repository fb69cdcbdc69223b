# capward kube tenant team-a --policy confidential --group team-a
# An example. See docs/kubernetes.md before you apply it.
apiVersion: "v1"
kind: "Namespace"
metadata:
  name: "team-a"
  labels:
    app.kubernetes.io/part-of: "capward"
    capward/policy: "confidential"
---
apiVersion: "rbac.authorization.k8s.io/v1"
kind: "RoleBinding"
metadata:
  name: "capward-binder"
  namespace: "team-a"
  labels:
    app.kubernetes.io/part-of: "capward"
roleRef:
  apiGroup: "rbac.authorization.k8s.io"
  kind: "ClusterRole"
  name: "capward-binder"
subjects:
- kind: "ServiceAccount"
  name: "capward-kube"
  namespace: "capward"
---
apiVersion: "rbac.authorization.k8s.io/v1"
kind: "RoleBinding"
metadata:
  name: "capward-tenant"
  namespace: "team-a"
  labels:
    app.kubernetes.io/part-of: "capward"
roleRef:
  apiGroup: "rbac.authorization.k8s.io"
  kind: "ClusterRole"
  name: "capward-tenant"
subjects:
- apiGroup: "rbac.authorization.k8s.io"
  kind: "Group"
  name: "team-a"
