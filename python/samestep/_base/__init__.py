"""What all other folders need: argument checks, warnings, nested values and generators."""
