"""The file formats. Each turns its files into views."""
