"""A memory for each caller, behind the service's `Hook`: its episodes, slots and store."""
