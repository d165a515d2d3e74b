"""From tasks to finished groups."""
