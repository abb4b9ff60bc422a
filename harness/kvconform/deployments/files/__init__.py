"""The files in which teams keep a deployment. They are only read, and nothing in them is run."""
