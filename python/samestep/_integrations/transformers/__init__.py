"""The adapter for the Trainer of transformers and its subclasses. Start at trainer.py."""
