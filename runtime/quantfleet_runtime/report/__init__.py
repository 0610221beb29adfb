"""What a build measured, as JSON and as one HTML page."""
