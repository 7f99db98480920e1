"""NetworkPolicy: one compiler, and an enforcer for each system that knows nothing of Kubernetes."""
