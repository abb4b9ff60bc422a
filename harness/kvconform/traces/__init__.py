"""`Trace`, the in-memory form of a workload, and the code that reads, generates and synthesizes traces."""
