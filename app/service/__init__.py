"""The one way from any protocol to the engine and back."""
