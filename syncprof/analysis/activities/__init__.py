"""Divides a job into the things that it repeats, such as training and evaluation."""
