"""Simulates a load on a release's real engine cores, on a virtual clock, for engines/simulator.py."""
