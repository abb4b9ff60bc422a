"""The one in-memory form of a workload, and the ways to get one."""
