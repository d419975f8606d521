"""What repairing a running pod takes: finding its netns, the repair modes, and connections that predate it."""
