"""Furiosa's Warboy: INT8 vision models, through furiosa-sdk 0.10."""
