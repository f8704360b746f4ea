"""`samedraw check MODEL`: starts the real service several ways, and compares its answers bit for bit."""
