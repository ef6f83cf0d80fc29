"""Lightning's Trainer, elastic."""
