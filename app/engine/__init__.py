"""The batching loop and its searches. It sees jobs and integer costs, never tensors."""
