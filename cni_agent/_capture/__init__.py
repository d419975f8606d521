"""From a pod to a policy, to rules, to the pod's network namespace.

`decision`, `options`, `policy`, `families` and `rules` are pure. `capturer` is the way into the kernel.
"""
