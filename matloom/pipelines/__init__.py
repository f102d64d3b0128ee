"""transformers' pipelines with a net as their model, and the answers that `run` gives."""
