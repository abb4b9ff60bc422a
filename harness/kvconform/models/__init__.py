"""Model profiles and their tokenizers."""
