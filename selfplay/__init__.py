"""Training: actors, the replay buffer, learners and the driver that schedules them."""
