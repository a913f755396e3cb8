"""Draws and their diagnostics. Knows no model."""
