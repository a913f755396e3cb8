"""The search for a posterior's modes, which gives `fit`, the refits, the evidence and the approximations their starts."""
