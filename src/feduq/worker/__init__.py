"""What runs beside the data: engines and statistics."""
