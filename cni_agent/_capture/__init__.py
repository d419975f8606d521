"""From a pod to a policy, to rules, to the pod's network namespace."""
