"""TGI's routes, and the list-shaped ones of custom handlers."""
