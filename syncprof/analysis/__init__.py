"""Pure functions from a timeline to figures. No torch, no I/O."""
