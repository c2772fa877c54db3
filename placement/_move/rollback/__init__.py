"""Surrounds phases 3 to 5: if one fails, modules and optimizers are put back."""
