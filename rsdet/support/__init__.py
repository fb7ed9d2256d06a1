"""Files, text, threads, hardware and pixel arrays: what every package needs."""
