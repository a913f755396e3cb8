"""Multimodal and badly scaled models, with posteriors by quadrature: `python -m benchmarks.modes`."""
