"""The coordinator's side: the Workers protocol, schedules, averaging and the round loop."""
