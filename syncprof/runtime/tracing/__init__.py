"""Which line each thread is on."""
