"""Shard sets: `.mds` files in a subfolder, and a manifest that names them."""
