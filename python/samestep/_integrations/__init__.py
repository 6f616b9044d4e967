"""Adapters for training frameworks. A framework is imported only once its adapter is used."""
