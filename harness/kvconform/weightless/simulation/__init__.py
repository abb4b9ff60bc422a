"""The release's own engine cores under load, on a virtual clock. targets/simulator.py is the other side."""
