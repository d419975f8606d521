"""Joins the parts that act on pods: the plugin's calls, the audit, and the record of each mesh pod."""
