"""Pictures. Each function returns a Matplotlib figure."""
