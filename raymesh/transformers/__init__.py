"""Hugging Face's Trainer, elastic."""
