"""Shard sets, their histories and views of them: `.mds` files, and a manifest that names them."""
