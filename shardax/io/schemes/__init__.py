"""How each tool stores quantized weights: one file for each scheme, onto the few forms in memory."""
