"""Models whose parameters are divided among ranks, by FSDP2 or by tensor parallelism."""
