"""Which elements of a parameter each device holds, and moving arrays between layouts."""
