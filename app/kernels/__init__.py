"""The arithmetic under the networks: one interface, implemented for each kind of device."""
