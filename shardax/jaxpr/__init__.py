"""Reading traced programs, and finding out what their results depend on."""
