"""What backends share: KV cells, the prefix cache, batch packing and the sampler."""
