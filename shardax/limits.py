"""The limits on what a file or a flag may ask for. Each is far beyond real use, and spares a hang or a crash."""

MAX_JSON_BYTES = 100_000_000  # the limit of a safetensors header
MAX_DCP_METADATA_BYTES = 1_000_000_000  # about 200 for each rank's box of each tensor
MAX_NESTING = 64
MAX_DEVICES = 2**17
MAX_TOKENS = 2**24
