"""Real parts for the tests and the benchmark, kept inside private namespaces."""
