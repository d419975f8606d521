"""Puts the plugin and its config on the node, and keeps them there."""
