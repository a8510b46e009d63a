"""A memory for each caller: its update rules, its episodes and their store."""
