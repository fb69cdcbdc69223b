"""Placement in Kubernetes: a scheduler extender and an admission webhook. It holds no policy."""
