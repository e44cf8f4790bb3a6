"""The driver, which submits launches and decides on retries."""
