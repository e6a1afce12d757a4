"""Rewrites that let the planner form loops. None changes a value beyond rounding, and none makes a loop."""
