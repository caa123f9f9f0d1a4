"""Computing on a mesh: weights that stay in shards until they are used, and rows that stay on their devices."""
