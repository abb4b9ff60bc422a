"""Deployments: the model, serve flags and KV connector that a case runs on, and their cache sizes."""
