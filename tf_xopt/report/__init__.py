"""What was done to a graph, as text, JSON, HTML and dumps, and why a limit was refused."""

from tf_xopt.report.summary import Report

__all__ = ["Report"]
