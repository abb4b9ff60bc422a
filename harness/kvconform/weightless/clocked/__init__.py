"""The release's own engine cores under load, on a virtual clock. targets/clocked.py is the other side."""
