"""What the reaper and the kube service both need of Kubernetes."""
