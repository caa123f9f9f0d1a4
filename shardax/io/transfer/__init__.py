"""From boxes to copies, and from copies to reads and writes, under one budget."""
