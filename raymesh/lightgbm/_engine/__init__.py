"""What training runs on: LightGBM's library, parameters and model text, and the network."""
