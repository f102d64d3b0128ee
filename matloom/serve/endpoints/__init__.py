"""One module for each family of endpoints: the fields of its requests, and its answers."""
