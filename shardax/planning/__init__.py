"""Rules, and the plans that load and export by them."""
