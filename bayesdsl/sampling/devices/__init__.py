"""Where chains run: in threads, side by side on devices, and on several machines."""
