"""Samplers and shards: the C++ orders and shard arithmetic, as torch's samplers."""
