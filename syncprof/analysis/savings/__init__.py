"""Estimates what a change would save, by replaying the recorded dependencies."""
