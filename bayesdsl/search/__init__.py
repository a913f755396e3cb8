"""The search for a posterior's modes, which `fit`, the refits, the evidence and the approximations share."""
