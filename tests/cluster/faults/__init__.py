"""The fault run: pods come and go on a node while things break around its agent. `run.FaultRun` ties it together."""
