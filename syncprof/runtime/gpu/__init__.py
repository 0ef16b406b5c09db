"""What the GPU did: one file a mode, behind the protocol in base.py."""
