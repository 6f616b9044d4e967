"""Keys, shard arithmetic, the cursor and its state. The rules are in csrc/order."""
