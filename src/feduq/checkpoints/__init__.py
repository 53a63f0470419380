"""The folder from which a killed job goes on."""
