"""What is served: a model, its flags, its tier and their sizes."""
