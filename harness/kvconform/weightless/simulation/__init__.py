"""The release's own engine cores under load, on a virtual clock. engines/simulator.py is the other side."""
