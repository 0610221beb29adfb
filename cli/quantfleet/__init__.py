"""QuantFleet from Python."""
