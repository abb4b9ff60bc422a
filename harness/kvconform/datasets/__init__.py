"""Prompts written for benchmark tools."""
