"""Runs a real model: `eager` the one that was traced, and `deployed` the one to be verified."""
