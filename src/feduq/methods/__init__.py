"""The uncertainty methods: each is a schedule and a posterior."""
