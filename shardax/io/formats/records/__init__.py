"""Rank records: each rank's flat pieces in a file of its own."""
