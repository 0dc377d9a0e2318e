"""Every adaptation to the CPU."""
