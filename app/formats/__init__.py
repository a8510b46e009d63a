"""The formats that can be translated. Each finds its segments, and puts their translations back."""
