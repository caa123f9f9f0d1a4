"""Where bytes live: this machine, the Hub or an object store."""
