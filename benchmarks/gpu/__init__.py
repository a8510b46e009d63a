"""The check for a real GPU, on random weights of real shapes. It needs no network."""
